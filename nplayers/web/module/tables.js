// A table's row, and the signals in a CSV file, as samples. datasets/tables/ does so in training.

const NUMBER = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;
const ISO_DATE = /^\d{4}-\d\d-\d\d$/;
const TRUTHS = new Map(Object.entries({ true: 1, yes: 1, false: 0, no: 0 }));
// Values this many times beyond those of training are in another unit, or misread.
const MAX_FACTOR = 5;

/** A row of cells by their columns' names. A category becomes its index, and a gap NaN. */
export function rowSample(row, columns) {
  if (Object.prototype.toString.call(row) !== "[object Object]") {
    const names = columns.map((column) => column.name).join(", ");
    throw new TypeError(`expected a Float32Array, or an object with the columns ${names}`);
  }
  const keys = Object.keys(row);
  return Float32Array.from(columns, (column) => {
    const place = placeOf(column.name, keys);
    if (place < 0) {
      throw new TypeError(`the row has no column “${column.name}”: give null if it is unknown`);
    }
    return cellValue(row[keys[place]], column);
  });
}

/** The number that stands for a cell of `column`. */
export function cellValue(cell, { name, categories, unit }) {
  const text = String(cell ?? "").trim();
  if (text === "" || Number.isNaN(cell)) return NaN;
  if (categories) {
    const place = placeOf(text, categories);
    return place < 0 ? NaN : place;
  }
  if (ISO_DATE.test(text) && Date.parse(text) >= -Infinity) return Date.parse(text) / 86_400_000;
  const bare = unit && text.endsWith(unit) ? text.slice(0, -unit.length) : text;
  // In 1,234 the comma may be a decimal mark or may separate thousands.
  const isDoubtful = /^[-+]?[1-9]\d{0,2},\d{3}$/.test(bare);
  const value = TRUTHS.get(text.toLowerCase()) ?? (isDoubtful ? NaN : numberIn(bare));
  if (Number.isNaN(value)) {
    throw new TypeError(`“${name}” takes a number such as 1234.5, not “${text}”`);
  }
  return value;
}

/** Whether a value is so far from those of training that its unit is in doubt. */
export function isFar(value, [low, high]) {
  const margin = MAX_FACTOR * (high - low || Math.max(Math.abs(high), 1));
  return value < low - margin || value > high + margin;
}

/** Each window of a recording, or each line of a file of signals, with the rows that it covers. */
export function* csvSamples(text, { columns, hop, width, ranges }, inputShape) {
  const rows = csvRows(text);
  const header = rows[0]?.cells.slice(columns ? 0 : 1).every(isText) ? rows.shift().cells : null;
  if (!rows.length) throw new Error("it has no rows of numbers");
  if (!columns) {
    yield* lineSamples(rows, inputShape);
    return;
  }
  const places = channelPlaces(columns, header, rows[0].cells.length, width);
  const channels = places.map((place) => Float32Array.from(rows, (row) => numberAt(row, place)));
  ranges?.forEach((range, c) => checkUnit(channels[c], range, columns[c]));
  const steps = inputShape.at(-1);
  for (let start = 0; start === 0 || start + steps <= rows.length; start += hop) {
    const end = Math.min(start + steps, rows.length);
    yield { start, end, sample: padded(channels.map((all) => all.subarray(start, end)), steps) };
  }
}

function* lineSamples(rows, inputShape) {
  const size = inputShape.reduce((a, b) => a * b, 1);
  for (const [start, row] of rows.entries()) {
    // The UCR archive puts a label first, and fills up short signals with NaN.
    const first = row.cells.length === size + 1 && inputShape.length === 2 ? 1 : 0;
    if (row.cells.length - first !== size) {
      throw new Error(
        `line ${row.line} has ${row.cells.length} cells, and the model takes ${size} numbers ` +
          "on each line",
      );
    }
    let end = row.cells.length;
    while (inputShape.length === 2 && end > first + 1 && /^(nan)?$/i.test(row.cells[end - 1])) end--;
    const signal = Float32Array.from({ length: end - first }, (_, i) => numberAt(row, first + i));
    yield { start, end: start + 1, sample: padded([signal], size) };
  }
}

function channelPlaces(columns, header, count, width) {
  if (header) {
    return columns.map((name) => {
      const place = placeOf(name, header);
      if (place >= 0) return place;
      throw new Error(`it has no column “${name}”: the model needs ${columns.join(", ")}`);
    });
  }
  if (count === columns.length) return columns.map((_, place) => place);
  // The columns of a training file with no header are named "column 1" and so on.
  if (count === width) return columns.map((name) => Number(name.slice("column ".length)) - 1);
  throw new Error(
    `it has ${count} columns and no header, and the model needs ${columns.length}: ` +
      columns.join(", "),
  );
}

function checkUnit(values, range, name) {
  const far = values.filter((value) => isFar(value, range));
  if (far.length >= 3 && far.length >= 0.9 * values.length) {
    throw new Error(
      `the values of “${name}”, such as ${Number(far[0].toPrecision(6))}, are far from the ` +
        `${range[0]} to ${range[1]} of training: is the unit the same?`,
    );
  }
}

// A short signal goes on at its last value.
function padded(channels, steps) {
  const sample = new Float32Array(channels.length * steps);
  channels.forEach((values, c) => sample.fill(values.at(-1), c * steps).set(values, c * steps));
  return sample;
}

// The rows that are neither empty nor comments. A separator within quotes is part of its cell.
function csvRows(text) {
  if (text.includes("\0")) throw new Error("it is not a text file: save it as CSV UTF-8");
  const lines = text
    .split(/\r\n?|\n/)
    .map((content, index) => ({ content, line: index + 1 }))
    .filter(({ content }) => /[^\s,;]/.test(content) && !content.startsWith("#"));
  const last = lines.at(-1)?.content.replace(/"[^"]*"/g, "") ?? "";
  const separator = [..."\t;,|"].find((each) => last.includes(each)) ?? " ";
  const cell = new RegExp(`(?:^|[${separator}]) *(?:"((?:[^"]|"")*)" *|([^${separator}]*))`, "g");
  return lines.map(({ content, line }) => {
    const found = ` ${separator === " " ? content.trim() : content}`.matchAll(cell);
    const cells = Array.from(found, ([, quoted, bare]) => quoted?.replaceAll('""', '"') ?? bare);
    return { line, cells: cells.map((each) => each.trim()) };
  });
}

function numberAt({ cells, line }, place) {
  const value = numberIn(cells[place] ?? "");
  if (!Number.isNaN(value)) return value;
  const problem = cells[place] ? `“${cells[place].slice(0, 40)}” is not a number` : "it is empty";
  throw new Error(`in line ${line}, column ${place + 1}, ${problem}`);
}

// With either decimal mark. NaN for anything else, and for what float32 cannot hold.
function numberIn(text) {
  const plain = text.trim().replace("−", "-").replace(",", ".");
  return NUMBER.test(plain) && Number.isFinite(Math.fround(plain)) ? Number(plain) : NaN;
}

function isText(cell) {
  return Number.isNaN(numberIn(cell));
}

// Where a name is, if only in another letter case; or -1.
function placeOf(name, names) {
  const spelling = (each) => each.normalize("NFKC").toLowerCase().trim().replace(/\s+/g, " ");
  const exact = names.indexOf(name);
  return exact >= 0 ? exact : names.findIndex((each) => spelling(each) === spelling(name));
}
