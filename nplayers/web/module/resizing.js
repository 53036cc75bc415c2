// Resizing as datasets/images/preprocessing.py does it with Pillow: along the rows and then down
// them, with bytes in between. A canvas would use another filter in each browser.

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
  const narrow = new Uint8Array(channels * image.height * columns.length);
  const line = new Uint8Array(channels * image.width);
  const end = rows.at(-1).first + rows.at(-1).weights.length;
  for (let top = rows[0].first; top < end; top += image.strip) {
    const count = Math.min(image.strip, end - top);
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
    const whole = (each) => Math.round((each / total) * 2 ** WEIGHT_BITS);
    return { first, weights: Int32Array.from(weights, whole) };
  });
}
