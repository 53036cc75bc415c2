// Resizing as datasets/images/preprocessing.py does it with Pillow: one axis and then the other,
// with bytes in between. A canvas would use another filter in each browser.

const WEIGHT_BITS = 22;
const FILTERS = {
  bilinear: { reach: 1, weight: (x) => 1 - x },
  bicubic: {
    reach: 2,
    weight: (x) => (x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((-0.5 * x + 2.5) * x - 4) * x + 2),
  },
};

/** An `image` of images.js as (channels, height, width), from 0 to `recipe.brightest`. */
export function resized(image, recipe) {
  const [channels, height, width] = recipe.shape;
  const filter = FILTERS[recipe.interpolation ?? "bilinear"];
  const [across, down] = framing([image.width, image.height], [width, height], recipe);
  const [columns, rows] = [across, down].map((axis) => tapsOf(axis, filter));
  // The order decides only the rounding. This is that of Pillow 13.
  const isDownFirst = image.height - down.count > Math.max(2 * (image.width - across.count), 0);
  const sample = new Float32Array(channels * height * width).fill(recipe.brightest);
  planesOf(image, channels).forEach((plane, c) => {
    const bytes = isDownFirst
      ? alongRows(alongColumns(plane, image.width, rows), image.width, columns)
      : alongColumns(alongRows(plane, image.width, columns), across.count, rows);
    const corner = (c * height + down.offset) * width + across.offset;
    bytes.forEach((byte, place) => {
      const row = Math.floor(place / across.count);
      sample[corner + row * width + (place % across.count)] = (byte * recipe.brightest) / 255;
    });
  });
  return sample;
}

function alongRows(plane, width, columns) {
  const result = new Uint8Array((plane.length / width) * columns.length);
  for (let start = 0, place = 0; start < plane.length; start += width) {
    for (const taps of columns) result[place++] = filtered(plane, start, 1, taps);
  }
  return result;
}

function alongColumns(plane, width, rows) {
  const result = new Uint8Array(rows.length * width);
  rows.forEach((taps, y) => {
    for (let x = 0; x < width; x++) result[y * width + x] = filtered(plane, x, width, taps);
  });
  return result;
}

// The pixels on white, as three planes or as one of gray.
function planesOf({ width, height, depth, strip, rows }, channels) {
  const planes = Array.from({ length: channels }, () => new Uint8Array(width * height));
  const [first, second, third] = planes;
  for (let top = 0; top < height; top += strip) {
    const count = Math.min(strip, height - top);
    const bytes = rows(top, count);
    for (let at = 0, place = top * width; at < count * width * depth; at += depth, place++) {
      const alpha = depth === 4 ? bytes[at + 3] : 255;
      const red = onWhite(bytes[at], alpha);
      const green = onWhite(bytes[at + 1], alpha);
      const blue = onWhite(bytes[at + 2], alpha);
      if (channels === 1) {
        first[place] = (19595 * red + 38470 * green + 7471 * blue + 32768) >> 16;
      } else {
        first[place] = red;
        second[place] = green;
        third[place] = blue;
      }
    }
  }
  return planes;
}

function onWhite(value, alpha) {
  return alpha === 255 ? value : Math.round(255 - ((255 - value) * alpha) / 255);
}

function filtered(bytes, start, step, { first, weights }) {
  let sum = 1 << (WEIGHT_BITS - 1);
  for (let i = 0, at = start + first * step; i < weights.length; i++, at += step) {
    sum = (sum + Math.imul(bytes[at], weights[i])) | 0;
  }
  return Math.max(0, Math.min(255, sum >> WEIGHT_BITS));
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
  const edge = Math.fround(start); // Pillow holds its box in float32.
  const step = Math.fround(Math.fround(start + length) - edge) / count;
  const spread = Math.max(step, 1);
  return Array.from({ length: count }, (_, place) => {
    const center = edge + (place + 0.5) * step;
    const first = Math.max(Math.floor(center - reach * spread + 0.5), 0);
    const end = Math.min(Math.floor(center + reach * spread + 0.5), size);
    const weights = Float64Array.from({ length: end - first }, (_, i) => {
      const distance = Math.abs(first + i + 0.5 - center) / spread;
      return distance < reach ? weight(distance) : 0;
    });
    const total = weights.reduce((a, b) => a + b);
    const whole = (each) => Math.round((each / total) * 2 ** WEIGHT_BITS);
    return { first, weights: Int32Array.from(weights, whole) };
  });
}
