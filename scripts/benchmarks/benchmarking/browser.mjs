// For browser.py: time the modules and the ONNX files in the current folder, in turns, and print
// the milliseconds of each one's quickest round.

import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const [nodeModules, rounds, seconds] = process.argv.slice(2);
const ort = createRequire(`${nodeModules}/`)("onnxruntime-web");
Object.assign(ort.env.wasm, { numThreads: 1, simd: true });
const sample = new Float32Array(new Uint8Array(readFileSync("sample")).buffer);

const calls = {};
for (const kind of ["float", "int8"]) {
  const model = await (await import(pathToFileURL(`${kind}.mjs`))).load();
  const session = await ort.InferenceSession.create(readFileSync(`${kind}.onnx`));
  const tensor = new ort.Tensor("float32", sample, [1, ...model.inputShape]);
  calls[`${kind}.mjs`] = () => model.run(sample);
  calls[`${kind}.onnx`] = async () =>
    (await session.run({ [session.inputNames[0]]: tensor }))[session.outputNames[0]].data;
}

const [ours, theirs] = [calls["float.mjs"](), await calls["float.onnx"]()];
const scale = Math.max(...theirs.map(Math.abs));
if (!ours.every((value, place) => Math.abs(value - theirs[place]) <= 1e-3 * scale)) {
  throw new Error(`the outputs differ: ${ours} and ${theirs}`);
}

async function milliseconds(call, duration) {
  const start = performance.now();
  let count = 0;
  for (; performance.now() - start < duration; count++) await call();
  return (performance.now() - start) / count;
}

// The engine optimizes WebAssembly in the background, once it has run for a while.
for (const call of Object.values(calls)) await milliseconds(call, 5000 * seconds);
const best = {};
for (let round = 0; round < rounds; round++) {
  for (const [name, call] of Object.entries(calls)) {
    best[name] = Math.min(best[name] ?? Infinity, await milliseconds(call, 1000 * seconds));
  }
}
console.log(JSON.stringify(best));
