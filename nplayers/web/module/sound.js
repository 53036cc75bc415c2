// A WAV file as samples: mixed to one channel, resampled and cut, as the reader `audio` does.

import { chunksOf } from "./riff.js";
import { windowStarts } from "./signals.js";

const EXTENSIBLE = 0xfffe;
// For each format and width in bytes, the value at a place, from -1 to 1. Format 3 is float.
const ENCODINGS = {
  "1 1": (view, at) => view.getUint8(at) / 128 - 1,
  "1 2": (view, at) => view.getInt16(at, true) / 2 ** 15,
  "1 3": (view, at) => (view.getInt8(at + 2) * 65536 + view.getUint16(at, true)) / 2 ** 23,
  "1 4": (view, at) => view.getInt32(at, true) / 2 ** 31,
  "3 4": (view, at) => view.getFloat32(at, true),
  "3 8": (view, at) => view.getFloat64(at, true),
};
// Floats may pass 1 a little. Far beyond that, they are on the scale of integers.
const MAX_FLOAT = 16;
const LOWEST_RATE = 100;
const HIGHEST_RATE = 768_000;
const MAX_STEPS = 1 << 27;

/** The loudest stretch, or with a `hop` each window, with the steps that it covers. */
export function* wavSamples(buffer, { sample_rate: rate, steps, shortest = 0, hop }) {
  const file = readWav(buffer);
  const sound = resampled(file.sound, file.rate, rate).map((x) => Math.max(-1, Math.min(1, x)));
  if (!sound.length || sound.length < shortest / 2) {
    const seconds = (count) => `${Number((count / rate).toPrecision(2))} s`;
    const trained = `the model was trained on ${seconds(shortest)} or more`;
    throw new Error(`it lasts ${seconds(sound.length)}, and ${trained}`);
  }
  const starts = hop ? windowStarts(sound.length, steps, hop) : [loudestStart(sound, steps)];
  for (const start of starts) {
    const sample = new Float32Array(steps);
    sample.set(sound.subarray(start, start + steps));
    yield { start, end: Math.min(start + steps, sound.length), sample };
  }
}

function readWav(buffer) {
  const chunks = chunksOf(buffer, "WAVE");
  if (!chunks) throw new Error("it is not a WAV file: convert it to one first");
  const [format, data] = [chunks.get("fmt "), chunks.get("data")];
  if (!format || !data || format.byteLength < 16) throw new Error("it is a damaged WAV file");
  const [channels, frame] = [format.getUint16(2, true), format.getUint16(12, true)];
  const isExtensible = format.getUint16(0, true) === EXTENSIBLE && format.byteLength >= 26;
  const read = ENCODINGS[`${format.getUint16(isExtensible ? 24 : 0, true)} ${frame / channels}`];
  if (!read) throw new Error("its sound is compressed: save it as 16-bit PCM");
  if (data.isCutOff) throw new Error("it is cut off: copy it again");
  const rate = format.getUint32(4, true);
  if (rate < LOWEST_RATE || rate > HIGHEST_RATE) {
    throw new Error(`its sample rate, ${rate} Hz, is not from ${LOWEST_RATE} to ${HIGHEST_RATE}`);
  }
  const sound = new Float32Array(Math.floor(data.byteLength / frame));
  for (let step = 0; step < sound.length; step++) {
    let sum = 0;
    for (let at = 0; at < frame; at += frame / channels) sum += read(data, step * frame + at);
    sound[step] = sum / channels;
    if (!(Math.abs(sound[step]) <= MAX_FLOAT)) {
      throw new Error(`it holds the value ${sound[step]}, and those of sound are from -1 to 1`);
    }
  }
  return { sound, rate };
}

// As SciPy's resample_poly: a sinc of ten lobes each way, in a Kaiser window with beta = 5.
function resampled(sound, from, to) {
  if (from === to) return sound;
  const common = greatestDivisor(from, to);
  const [up, down] = [to / common, from / common];
  const lobe = Math.max(up, down);
  const half = 10 * lobe;
  const taps = Float64Array.from({ length: 2 * half + 1 }, (_, place) => {
    const angle = (Math.PI * (place - half)) / lobe;
    const window = bessel(5 * Math.sqrt(1 - ((place - half) / half) ** 2));
    return window * (angle ? Math.sin(angle) / angle : 1);
  });
  const gain = up / taps.reduce((a, b) => a + b);
  if ((sound.length * up) / down > MAX_STEPS) throw new Error("it is too long: cut it into parts");
  return new Float32Array(Math.ceil((sound.length * up) / down)).map((_, step) => {
    const last = Math.min(Math.floor((step * down + half) / up), sound.length - 1);
    let sum = 0;
    for (let i = Math.max(Math.ceil((step * down - half) / up), 0); i <= last; i++) {
      sum += sound[i] * taps[half + step * down - i * up];
    }
    return gain * sum;
  });
}

function greatestDivisor(a, b) {
  return b ? greatestDivisor(b, a % b) : a;
}

// The modified Bessel function I0, by its series.
function bessel(x) {
  let sum = 1;
  for (let k = 1, term = 1; term > 1e-12; k++) sum += term *= (x / (2 * k)) ** 2;
  return sum;
}

// The energies are whole numbers, so that equal stretches tie exactly. The last of them wins.
function loudestStart(sound, steps) {
  const energy = (step) => Math.round(32768 * sound[step]) ** 2;
  let [best, most, gained] = [0, 0, 0];
  for (let start = 1; start + steps <= sound.length; start++) {
    gained += energy(start + steps - 1) - energy(start - 1);
    if (gained >= most) [best, most] = [start, gained];
  }
  return best;
}
