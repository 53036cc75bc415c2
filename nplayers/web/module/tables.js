// A table's row and a CSV file's cells as numbers, as datasets/tables/ reads them.

const NUMBER = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;
const ISO_DATE = /^\d{4}-\d\d-\d\d$/;
const MISSING = /^(|\?|-+|nan?|n\/a|#n\/a|none|null)$/i;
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
  if (MISSING.test(text)) return NaN;
  const days = ISO_DATE.test(text) ? Date.parse(text) / 86_400_000 : NaN;
  if (!Number.isNaN(days)) return days;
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

/** Refuse a column whose values are nearly all unlike those of training. */
export function checkUnit(values, name, [low, high], smallest) {
  const known = values.filter((value) => value && !Number.isNaN(value));
  const unlike = known.filter((value) => {
    const size = Math.abs(value);
    const isLarge = size > MAX_FACTOR * Math.max(-low, high);
    return isFar(value, [low, high]) || isLarge || size * MAX_FACTOR < smallest;
  });
  if (low < high && unlike.length >= 3 && unlike.length >= 0.9 * known.length) {
    throw new Error(
      `the values of “${name}”, such as ${Number(unlike[0].toPrecision(6))}, are far from the ` +
        `${low} to ${high} of training: is the unit the same?`,
    );
  }
}

/** A CSV file's header or null, and its other rows that are not empty, with their lines. */
export function readCsv(text, columns) {
  if (text.includes("\0")) throw new Error("it is not a text file: save it as CSV UTF-8");
  const lines = text
    .split(/\r\n?|\n/)
    .map((content, index) => ({ content: content.replace(/;\s*$/, ""), line: index + 1 }))
    .filter(({ content }) => /[^\s,;]/.test(content));
  const first = lines.findIndex(({ content }) => !content.startsWith("#"));
  if (first < 0) throw new Error("it is empty");
  const split = splitterFor(lines[Math.min(first + 1, lines.length - 1)].content);
  const rows = lines
    .filter(({ content }) => !content.startsWith("#"))
    .map(({ content, line }) => ({ cells: split(content), line }));
  // NumPy writes its header as a comment.
  const comment = first ? split(lines[first - 1].content.replace(/^#\s*/, "")) : [];
  const commented = comment.length === rows[0].cells.length ? comment : null;
  const isName = (cell, place) => isText(cell) && !isText(rows[1]?.cells[place] ?? "");
  // The header may hold numbers, as that of pandas does.
  const isKnown = columns?.join() === rows[0].cells.filter(Boolean).join();
  const header = isKnown || rows[0].cells.some(isName) ? rows.shift().cells : commented;
  if (!rows.length) throw new Error("it has no rows of numbers");
  return { header, rows };
}

/** The number in a row's cell, or NaN for a gap. */
export function numberAt({ cells, line }, place) {
  const cell = cells[place] ?? "";
  if (!isText(cell)) return numberIn(cell);
  throw new Error(`in line ${line}, column ${place + 1}, “${cell.slice(0, 40)}” is not a number`);
}

/** Whether a cell is neither a number nor a gap. */
export function isText(cell) {
  return Number.isNaN(numberIn(cell)) && !MISSING.test(cell);
}

// The function that cuts lines like this one into cells. A comma comes late, since it may also be
// a decimal mark.
function splitterFor(example) {
  const unquoted = example.replace(/"[^"]*"/g, "");
  const mark = [..."\t;,|"].find((each) => unquoted.includes(each)) ?? " ";
  const cell = new RegExp(`[${mark}] *(?:"((?:[^"]|"")*)" *(?![^${mark}])|([^${mark}]*))`, "g");
  return (line) =>
    Array.from(`${mark}${mark === " " ? line.trim() : line}`.matchAll(cell), ([, quoted, bare]) =>
      (quoted?.replaceAll('""', '"') ?? bare).trim(),
    );
}

/** With either decimal mark. NaN for anything else, and for what float32 cannot hold. */
export function numberIn(text) {
  const plain = text.trim().replace("−", "-").replace(",", ".");
  return NUMBER.test(plain) && Number.isFinite(Math.fround(plain)) ? Number(plain) : NaN;
}

/** Where a name is, if only in another letter case; or -1. */
export function placeOf(name, names) {
  const spelling = (each) => each.normalize("NFKC").toLowerCase().trim().replace(/\s+/g, " ");
  const exact = names.indexOf(name);
  return exact >= 0 ? exact : names.findIndex((each) => spelling(each) === spelling(name));
}
