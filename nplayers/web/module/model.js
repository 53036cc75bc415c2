// The model. exporting.py defines MODEL, which describes it, and WASM, its compressed binary.

import { answerOf } from "./answers.js";
import { imageSample } from "./images.js";
import { csvSamples } from "./signals.js";
import { wavSamples } from "./sound.js";
import { rowSample } from "./tables.js";

const MAX_FILE_BYTES = 1 << 27;
// Noise may take pixels past 1, but not this far.
const MAX_PIXEL = 16;
// How long a file's windows are worked on before a page gets to respond.
const BUSY_MILLISECONDS = 50;

let compiled;

/** A new instance of the model, with its own memory. The .d.mts file describes it. */
export async function load() {
  const { exports } = await WebAssembly.instantiate(await (compiled ??= compile()), { Math });
  exports.initialize();
  const floats = (address, shape) =>
    new Float32Array(exports.memory.buffer, address, shape.reduce((a, b) => a * b, 1));
  const input = floats(exports.inputAddress(), MODEL.inputShape);
  const output = floats(exports.outputAddress(), MODEL.outputShape);

  function run(sample) {
    if (kindOf(sample) !== "Float32Array") {
      throw new TypeError(`run takes a Float32Array, not ${kindOf(sample)}`);
    }
    if (sample.length !== input.length) {
      throw new RangeError(
        `the model takes ${input.length} numbers, one sample of shape ` +
          `(${MODEL.inputShape.join(", ")}), not ${sample.length}`,
      );
    }
    input.set(sample);
    exports.run();
    return output.slice();
  }

  function answer(sample) {
    if (!MODEL.names) {
      throw new TypeError(`the model outputs (${MODEL.outputShape.join(", ")}), so use run`);
    }
    const outputs = run(sample);
    if (!sample.every((x) => Number.isFinite(x) || (MODEL.fillsGaps && Number.isNaN(x)))) {
      throw new RangeError("a value is missing or infinite, and the model does not fill gaps");
    }
    return answerOf(outputs, MODEL);
  }

  async function predict(source) {
    return answer(await sampleOf(source));
  }

  async function predictFile(file) {
    const answers = [];
    let resumed = performance.now();
    for (const { start, end, sample } of await samplesIn(file)) {
      answers.push({ start, end, ...answer(sample) });
      if (performance.now() - resumed > BUSY_MILLISECONDS) {
        await new Promise((resolve) => setTimeout(resolve));
        resumed = performance.now();
      }
    }
    return answers;
  }

  const { task, classes, columns, threshold, inputShape, outputShape } = structuredClone(MODEL);
  return { run, predict, predictFile, task, classes, columns, threshold, inputShape, outputShape };
}

async function compile() {
  try {
    const text = atob(WASM);
    const bytes = new Uint8Array(text.length);
    for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
    return await WebAssembly.compile(await new Response(stream).arrayBuffer());
  } catch (cause) {
    throw new Error(
      `the model needs WebAssembly with SIMD, as in browsers since 2023 (${cause.message})`,
      { cause },
    );
  }
}

async function sampleOf(source) {
  if (kindOf(source) === "Float32Array") {
    if (MODEL.takesPixels && source.some((value) => value > MAX_PIXEL)) {
      throw new RangeError("the model takes pixels from 0 to 1: divide them by 255");
    }
    return source;
  }
  if (MODEL.image?.problem) throw new TypeError(MODEL.image.problem);
  if (MODEL.image) return imageSample(source, MODEL.image);
  if (MODEL.columns) return rowSample(source, MODEL.columns);
  throw new TypeError(
    `this model's predict takes a Float32Array of shape (${MODEL.inputShape.join(", ")}), not ` +
      `${kindOf(source)}${MODEL.audio || MODEL.csv ? ": for a file, use predictFile" : ""}`,
  );
}

async function samplesIn(file) {
  if (!MODEL.audio && !MODEL.csv) {
    throw new TypeError("predictFile is for models of signals and sound: use predict");
  }
  if (!(file instanceof Blob)) throw new TypeError(`expected a Blob, not ${kindOf(file)}`);
  if (file.size > MAX_FILE_BYTES) {
    throw new RangeError(`it is larger than ${MAX_FILE_BYTES >> 20} MiB: cut it into parts`);
  }
  if (MODEL.audio) return wavSamples(await file.arrayBuffer(), MODEL.audio);
  return csvSamples(await file.text(), MODEL.csv, MODEL.inputShape);
}

// Unlike instanceof, this knows a value from another frame or context.
function kindOf(value) {
  return Object.prototype.toString.call(value).slice(8, -1);
}
