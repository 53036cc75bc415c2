// The signals in a CSV file as samples, as datasets/recordings/unlabeled.py makes them.

import { readLog } from "./logs.js";
import { isText, numberAt, readCsv } from "./tables.js";

/** Each window of a log, or the sample on each line, with the rows that it covers. */
export function* csvSamples(text, schema, shape) {
  const table = readCsv(text, schema.columns);
  const [channels, steps] = shape;
  const width = table.rows[0].cells.length;
  // Beside its channels, a log may have a clock, a subject and a label.
  const isNearer = Math.abs(width - channels) < Math.abs(width - steps) || width === channels;
  if (shape.length === 1) yield* rowSamples(table.rows, channels);
  else if (schema.columns || channels > 1) yield* logSamples(table, schema, shape);
  else if (isNearer && width <= channels + 3) yield* logSamples(table, schema, shape);
  else yield* lineSamples(table.rows, schema, steps);
}

/** A window every `hop` steps, and one more for the last steps if only they would be lost. */
export function windowStarts(length, steps, hop) {
  const starts = [0];
  while (starts.at(-1) + hop + steps <= length) starts.push(starts.at(-1) + hop);
  if (hop <= steps && starts.at(-1) + steps < length) starts.push(length - steps);
  return starts;
}

function* logSamples(table, schema, [count, steps]) {
  const { channels, stretches } = readLog(table, schema, count, steps);
  checkLength(stretches.reduce((most, rows) => Math.max(most, rows.length), 0), schema, "it");
  for (const rows of stretches.filter((each) => 2 * each.length >= schema.shortest)) {
    for (const first of windowStarts(rows.length, steps, schema.hop)) {
      const some = rows.slice(first, first + steps);
      const sample = padded(channels.map((values) => some.map((row) => values[row])), steps);
      yield { start: some[0], end: some[0] + some.length, sample };
    }
  }
}

// The UCR archive puts a label first, and fills up short signals with NaN.
function* lineSamples(rows, schema, steps) {
  const skipped = isText(rows[0].cells[0]) || rows[0].cells.length === steps + 1 ? 1 : 0;
  for (const [start, row] of rows.entries()) {
    const signal = row.cells.slice(skipped).map((_, place) => numberAt(row, skipped + place));
    while (Number.isNaN(signal.at(-1))) signal.pop();
    if (signal.some(Number.isNaN)) throw new Error(`line ${row.line} has a gap`);
    checkLength(signal.length, schema, `line ${row.line}`);
    for (const first of windowStarts(signal.length, steps, schema.hop)) {
      yield { start, end: start + 1, sample: padded([signal.slice(first, first + steps)], steps) };
    }
  }
}

function* rowSamples(rows, size) {
  for (const [start, row] of rows.entries()) {
    if (row.cells.length !== size) {
      throw new Error(`line ${row.line} has ${row.cells.length} cells instead of ${size}`);
    }
    const sample = Float32Array.from(row.cells, (_, place) => numberAt(row, place));
    yield { start, end: start + 1, sample };
  }
}

function checkLength(steps, { shortest }, subject) {
  if (2 * steps < shortest) {
    throw new Error(
      `${subject} is too short: it has ${steps} steps, and the model was trained on ${shortest}`,
    );
  }
}

// A short signal goes on at its last value.
function padded(channels, steps) {
  const sample = new Float32Array(channels.length * steps);
  channels.forEach((values, c) => sample.fill(values.at(-1), c * steps).set(values, c * steps));
  return sample;
}
