// An image of any kind as a sample: decoded, upright and on white.

import { resized } from "./resizing.js";
import { chunksOf } from "./riff.js";

const MAX_PIXELS = 80_000_000;
// A large image is read in strips of rows, since phones limit the size of a canvas.
const STRIP_PIXELS = 1 << 21;
const STRIP_ROWS = 4096;
const ORIENTATION_TAG = 0x112;
// For EXIF's orientations from 1 to 8, where the stored x and y axes point in the upright image.
const TURNS = [
  [1, 0, 0, 1], [-1, 0, 0, 1], [-1, 0, 0, -1], [1, 0, 0, -1],
  [0, 1, 1, 0], [0, 1, -1, 0], [0, -1, -1, 0], [0, -1, 1, 0],
];

/** The pixels of `source`, as the model with this `recipe` takes them. */
export async function imageSample(source, recipe) {
  if (ArrayBuffer.isView(source?.data)) return resized(fromArray(source), recipe);
  const kind = Object.prototype.toString.call(source).slice(8, -1);
  if (!/Blob|File$|Image|Canvas|Video/.test(kind)) {
    throw new TypeError(
      `expected an image, a canvas, a video frame, a Blob or {data, width, height}, not ${kind}`,
    );
  }
  if (typeof createImageBitmap !== "function") {
    throw new TypeError(
      "only a browser can decode images: decode it first, and give {data, width, height}",
    );
  }
  const [image, turn] = source instanceof Blob ? await opened(source, recipe) : [source];
  const bitmap = await decoded(image);
  try {
    return resized(fromBitmap(bitmap, turn), recipe);
  } finally {
    bitmap.close();
  }
}

// The file for the browser to decode, and the turn that it then still needs, if any.
async function opened(blob, { white }) {
  const head = String.fromCharCode(...new Uint8Array(await blob.slice(0, 25).arrayBuffer()));
  if (white && white !== 65535 && head.startsWith("\x89PNG") && head.charCodeAt(24) === 16) {
    throw new Error(
      `it has 16 bits a pixel, with white at ${white}, and a browser reads only 8: ` +
        "scale it to 8 bits first",
    );
  }
  if (head.slice(8, 12) !== "WEBP") return [blob];
  // Not all browsers obey a WebP file's orientation, so it is taken out of a copy.
  const buffer = await blob.arrayBuffer();
  const exif = chunksOf(buffer, "WEBP")?.get("EXIF");
  const orientation = exif ? takeOrientation(exif) : 1;
  return [new Blob([buffer]), TURNS[orientation - 1]];
}

// Set the orientation in EXIF data to 1, and give what it was.
function takeOrientation(exif) {
  try {
    const start = exif.getUint8(0) === "E".charCodeAt(0) ? "Exif\0\0".length : 0;
    const little = exif.getUint8(start) === "I".charCodeAt(0);
    const table = start + exif.getUint32(start + 4, little);
    for (let n = exif.getUint16(table, little), at = table + 2; n; n--, at += 12) {
      if (exif.getUint16(at, little) !== ORIENTATION_TAG) continue;
      const orientation = exif.getUint16(at + 8, little);
      exif.setUint16(at + 8, 1, little);
      return orientation;
    }
  } catch {
    // Data that is cut short has no orientation.
  }
  return 1;
}

async function decoded(source) {
  try {
    await source.decode?.();
    // Training reads the numbers in the file, whatever its color profile says.
    return await createImageBitmap(source, { colorSpaceConversion: "none" });
  } catch (cause) {
    const reason =
      source instanceof Blob
        ? "it is damaged, or is not an image that this browser reads, such as JPEG, PNG or WebP"
        : `the image has not loaded, or is empty or damaged (${cause.message})`;
    throw new Error(reason, { cause });
  }
}

// This and the next give a size, and a function for the bytes of up to `strip` rows.
function fromArray({ data, width, height }) {
  const depth = data.length / (width * height);
  const isSize = [width, height].every((side) => Number.isInteger(side) && side > 0);
  if (!/^Uint8/.test(data[Symbol.toStringTag]) || !isSize || (depth !== 3 && depth !== 4)) {
    throw new TypeError(
      `expected RGB or RGBA bytes for ${width}×${height} pixels, ` +
        `not a ${data[Symbol.toStringTag]} of ${data.length}`,
    );
  }
  return { width, height, depth, strip: height, rows: () => data };
}

function fromBitmap(bitmap, [a, b, c, d] = TURNS[0]) {
  const [width, height] = a ? [bitmap.width, bitmap.height] : [bitmap.height, bitmap.width];
  if (width * height > MAX_PIXELS) {
    throw new RangeError(`it has more than ${MAX_PIXELS / 1e6} million pixels: scale it down`);
  }
  const strip = Math.min(Math.ceil(STRIP_PIXELS / width), STRIP_ROWS, height);
  const context = new OffscreenCanvas(width, strip).getContext("2d", { willReadFrequently: true });
  context.fillStyle = "white";
  const rows = (top, count) => {
    context.resetTransform();
    context.fillRect(0, 0, width, count);
    context.setTransform(a, b, c, d, a + c < 0 ? width : 0, (b + d < 0 ? height : 0) - top);
    context.drawImage(bitmap, 0, 0);
    return context.getImageData(0, 0, width, count).data;
  };
  return { width, height, depth: 4, strip, rows };
}
