// An image as a sample: upright, on white, and resized as datasets/images/preprocessing.py does.

const MAX_PIXELS = 80_000_000;
// A large image is read this many pixels at a time, since phones limit the size of a canvas.
const STRIP_PIXELS = 1 << 21;

const FILTERS = {
  bilinear: { reach: 1, weight: (x) => 1 - x },
  bicubic: {
    reach: 2,
    weight: (x) => (x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((-0.5 * x + 2.5) * x - 4) * x + 2),
  },
};

/** The pixels of `source` as (channels, height, width), from 0 to `recipe.brightest`. */
export async function imageSample(source, recipe) {
  if (ArrayBuffer.isView(source?.data)) return resized(fromArray(source), recipe);
  const bitmap = await decoded(source, recipe);
  try {
    return resized(fromBitmap(bitmap), recipe);
  } finally {
    bitmap.close();
  }
}

async function decoded(source, recipe) {
  const kind = Object.prototype.toString.call(source).slice(8, -1);
  if (!/Blob|File|Image|Canvas|Video/.test(kind)) {
    throw new TypeError(
      `expected an image, a canvas, a video frame, a Blob or {data, width, height}, not ${kind}`,
    );
  }
  if (typeof createImageBitmap !== "function") {
    throw new TypeError(
      "only a browser can decode images: decode it first, and give {data, width, height}",
    );
  }
  if (source instanceof Blob && recipe.white && (await isDeepPng(source))) {
    throw new Error(
      `it has 16 bits a pixel, with white at ${recipe.white}, and a browser reads only 8: ` +
        "scale it to 8 bits first",
    );
  }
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

async function isDeepPng(blob) {
  const head = new Uint8Array(await blob.slice(0, 25).arrayBuffer());
  return String.fromCharCode(...head.subarray(1, 4)) === "PNG" && head[24] === 16;
}

// Each of these two gives a size, and a function for the RGB or RGBA bytes of some rows.
function fromArray({ data, width, height }) {
  const depth = data.length / (width * height);
  const isSize = [width, height].every((side) => Number.isInteger(side) && side > 0);
  if (!/^Uint8/.test(data[Symbol.toStringTag]) || !isSize || (depth !== 3 && depth !== 4)) {
    throw new TypeError(
      `expected RGB or RGBA bytes for ${width}×${height} pixels, ` +
        `not a ${data[Symbol.toStringTag]} of ${data.length}`,
    );
  }
  return { width, height, depth, rows: (top) => data.subarray(top * width * depth) };
}

function fromBitmap(bitmap) {
  const { width, height } = bitmap;
  if (width * height > MAX_PIXELS) {
    throw new RangeError(`it has more than ${MAX_PIXELS / 1e6} million pixels: scale it down`);
  }
  const canvas = new OffscreenCanvas(width, Math.min(stripRows(width), height));
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.fillStyle = "white";
  const rows = (top, count) => {
    context.fillRect(0, 0, width, count);
    context.drawImage(bitmap, 0, top, width, count, 0, 0, width, count);
    return context.getImageData(0, 0, width, count).data;
  };
  return { width, height, depth: 4, rows };
}

function stripRows(width) {
  return Math.min(Math.ceil(STRIP_PIXELS / width), 4096);
}

// Along the rows and then down them, with bytes in between, as Pillow does.
function resized(image, recipe) {
  const [channels, height, width] = recipe.shape;
  const filter = FILTERS[recipe.interpolation ?? "bilinear"];
  const [across, down] = framing([image.width, image.height], [width, height], recipe);
  const [columns, rows] = [across, down].map((axis) => tapsOf(axis, filter));
  const narrow = new Uint8Array(channels * image.height * columns.length);
  const line = new Uint8Array(channels * image.width);
  const end = rows.at(-1).first + rows.at(-1).weights.length;
  for (let top = rows[0].first; top < end; top += stripRows(image.width)) {
    const count = Math.min(stripRows(image.width), end - top);
    const bytes = image.rows(top, count);
    for (let y = 0; y < count; y++) {
      readLine(bytes, y * image.width * image.depth, image, line);
      for (let c = 0; c < channels; c++) {
        const start = (c * image.height + top + y) * columns.length;
        for (let x = 0; x < columns.length; x++) {
          narrow[start + x] = filtered(line, c * image.width, 1, columns[x]);
        }
      }
    }
  }
  const sample = new Float32Array(channels * height * width).fill(recipe.brightest);
  for (let c = 0; c < channels; c++) {
    const plane = c * image.height * columns.length;
    rows.forEach((taps, y) => {
      const start = (c * height + down.offset + y) * width + across.offset;
      for (let x = 0; x < columns.length; x++) {
        const byte = filtered(narrow, plane + x, columns.length, taps);
        sample[start + x] = (byte * recipe.brightest) / 255;
      }
    });
  }
  return sample;
}

// One row of pixels on white, as three planes or as one of gray.
function readLine(bytes, at, { width, depth }, line) {
  for (let x = 0; x < width; x++, at += depth) {
    const alpha = depth === 4 ? bytes[at + 3] : 255;
    const red = onWhite(bytes[at], alpha);
    const green = onWhite(bytes[at + 1], alpha);
    const blue = onWhite(bytes[at + 2], alpha);
    if (line.length === width) {
      line[x] = (19595 * red + 38470 * green + 7471 * blue + 32768) >> 16;
    } else {
      line[x] = red;
      line[width + x] = green;
      line[2 * width + x] = blue;
    }
  }
}

function onWhite(value, alpha) {
  return alpha === 255 ? value : Math.round(255 - ((255 - value) * alpha) / 255);
}

function filtered(bytes, start, step, { first, weights }) {
  let sum = 0.5;
  for (let i = 0, at = start + first * step; i < weights.length; i++, at += step) {
    sum += bytes[at] * weights[i];
  }
  return Math.max(0, Math.min(255, sum | 0));
}

// For each axis: `length` of the image's `size` pixels, from `start` on, become `count` pixels of
// the sample, from `offset` on.
function framing(sizes, sides, { resize, crop_fraction: fraction }) {
  const covered = sides.map((side) => (fraction ? Math.floor(side / fraction) : side));
  const scales = covered.map((side, axis) => side / sizes[axis]);
  const tight = scales[0] > scales[1] ? 0 : 1;
  return sizes.map((size, axis) => {
    const whole = { size, start: 0, length: size, count: sides[axis], offset: 0 };
    if (resize === "stretch") return whole;
    if (resize === "pad") {
      const count = Math.max(1, roundToEven(size * scales[1 - tight]));
      return { ...whole, count, offset: (sides[axis] - count) >> 1 };
    }
    const exact = (size * covered[tight]) / sizes[tight];
    const scaled = fraction ? Math.floor(exact) : exact;
    const margin = (scaled - sides[axis]) / 2;
    const start = ((fraction ? roundToEven(margin) : margin) * size) / scaled;
    return { ...whole, start, length: (sides[axis] * size) / scaled };
  });
}

function roundToEven(value) {
  return value % 1 === 0.5 ? 2 * Math.round(value / 2) : Math.round(value);
}

// The weights of each output pixel. The filter widens as the image shrinks, so all pixels count.
function tapsOf({ size, start, length, count }, { reach, weight }) {
  const spread = Math.max(length / count, 1);
  return Array.from({ length: count }, (_, place) => {
    const center = start + ((place + 0.5) * length) / count;
    const first = Math.max(Math.floor(center - reach * spread + 0.5), 0);
    const end = Math.min(Math.floor(center + reach * spread + 0.5), size);
    const weights = Float64Array.from({ length: end - first }, (_, i) => {
      const distance = Math.abs(first + i + 0.5 - center) / spread;
      return distance < reach ? weight(distance) : 0;
    });
    const total = weights.reduce((a, b) => a + b);
    return { first, weights: weights.map((each) => each / total) };
  });
}
