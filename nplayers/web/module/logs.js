// A table as a sensor's log: its channels, and its unbroken stretches of rows in order of time.
// These are the rules of datasets/recordings/logs.py.

import { checkUnit, isText, numberAt, numberIn, placeOf } from "./tables.js";

// A clock's name has one of the words, or starts with one of the units.
const CLOCK_WORD = /^(timestamps?|(date)?time|date|epoch|elapsed|zeit)$/;
const CLOCK_UNIT = /^(ts?|secs?|(milli|micro)?seconds|millis|micros|ms|ticks)$/;
const SOURCES =
  "subject|patient|participant|person|user|customer|speaker|session|recording|device|machine";
const SOURCE_NAME = new RegExp(`^(${SOURCES})[\\W_]*(id|no|nr|num|number)?$`, "i");
const LABEL_NAME = /^(labels?|class|target|category)$/i;
// Fewer rows than this may rise by chance, and show no usual pace.
const MIN_ROWS = 16;
// A pause lasts longer than a window does, and than this many usual steps.
const PAUSE_STEPS = 10;
// Sensors of one nominal rate differ by less than this factor.
const MAX_RATE_RATIO = 1.5;

/** The values of `count` channels with their gaps filled, and the rows that a window may span. */
export function readLog(table, schema, count, steps) {
  const { header, rows } = table;
  const all = rows[0].cells.map((_, place) => place);
  const named = schema.columns && namedPlaces(table, schema);
  const rest = all.filter((place) => !named?.includes(place) && all.length > count);
  // The finest clock orders the rows: a time of day, and not the date beside it.
  const clocks = new Map(rest.map((place) => [place, timesIn(table, place)]));
  const [times] = [...clocks.values()].sort((a, b) => new Set(b).size - new Set(a).size);
  const sources = rest.filter(
    (place) => SOURCE_NAME.test(header?.[place]) || schema.sources.includes(header?.[place]),
  );
  const isChannel = (place) =>
    !(clocks.get(place) || sources.includes(place)) &&
    !(LABEL_NAME.test(header?.[place]) || isText(rows[0].cells[place]));
  const places = named ?? all.filter(isChannel);
  if (places.length !== count) {
    throw new Error(`it has ${places.length} columns of readings, and the model takes ${count}`);
  }
  const channels = places.map((place) => Float32Array.from(rows, (row) => numberAt(row, place)));
  schema.smallest?.forEach((smallest, c) =>
    checkUnit(channels[c], schema.columns[c], schema.ranges[c], smallest),
  );

  // With no clock, the rows' numbers show where a subject was away.
  const order = times ?? [...rows.keys()];
  const stretches = bySource(rows, sources, times ? null : steps).flatMap((own) =>
    unbroken(own, order, steps),
  );
  for (const stretch of stretches) {
    channels.forEach((values, c) => fillGaps(values, stretch, steps, rows, places[c]));
  }
  if (times) checkRate(stretches, times, schema.interval);
  return { channels, stretches };
}

function namedPlaces({ header, rows }, { columns, width }) {
  const count = rows[0].cells.length;
  // The columns of a training file with no header are named "column 1" and so on.
  if (count === width) return columns.map((name) => Number(name.slice("column ".length)) - 1);
  if (count === columns.length && (width || !header)) return columns.map((_, place) => place);
  const needed = `the model needs ${columns.join(", ")}`;
  if (!header) throw new Error(`it has ${count} columns and no header, and ${needed}`);
  return columns.map((name) => {
    const place = placeOf(name, header);
    if (place < 0) throw new Error(`it has no column “${name}”, and ${needed}`);
    return place;
  });
}

// A column's values, if it is a clock: it is named so, or comes first, and it runs one way.
function timesIn({ header, rows }, place) {
  const name = header?.[place] ?? "";
  const words = name.replace(/([a-z])([A-Z])/g, "$1 $2").toLowerCase().match(/[a-z]+/g) ?? [];
  const isNamed = words.some((word) => CLOCK_WORD.test(word)) || CLOCK_UNIT.test(words[0]);
  if (header ? !isNamed : place || rows.length <= MIN_ROWS) return null;
  const times = rows.map(({ cells }) => timeIn(cells[place] ?? ""));
  if (times.some(Number.isNaN)) return null;
  if (/^time(stamp)?$/i.test(name)) return times;
  // A coarse clock stands still for some rows, and so does a slow temperature.
  const moves = differences(times).filter((step) => step || !header || /^T\b/.test(name));
  const [rises, falls] = [1, -1].map((sign) => moves.filter((step) => sign * step > 0).length);
  const steady = header ? Math.max(rises, falls) : rises;
  return steady >= Math.max(1, 0.9 * moves.length) ? times : null;
}

// A number, or in seconds a time of day or an ISO date.
function timeIn(cell) {
  if (!cell.includes(":")) return numberIn(cell);
  if (/^\d{4}-/.test(cell)) return Date.parse(cell.replace(" ", "T")) / 1000;
  return cell.split(":").reduce((total, part) => 60 * total + numberIn(part), 0);
}

// The rows of each subject. With `steps`, blocks of one length between empty lines are also apart.
function bySource(rows, sources, steps) {
  const blocks = cut([...rows.keys()], (before, row) => rows[row].line > rows[before].line + 1);
  const usual = quantile(blocks.map((block) => block.length), 0.5);
  const even = blocks.filter((block) => block.length === usual).length;
  const areTakes = steps && even >= Math.max(3, 0.8 * blocks.length);
  return (areTakes && usual >= Math.max(MIN_ROWS, steps) ? blocks : [blocks.flat()]).flatMap(
    (block) => {
      const groups = new Map();
      for (const row of block) {
        const key = JSON.stringify(sources.map((place) => rows[row].cells[place]));
        (groups.get(key) ?? groups.set(key, []).get(key)).push(row);
      }
      return [...groups.values()];
    },
  );
}

// The rows in order of time, cut where the clock starts anew and where the logger paused.
function unbroken(rows, times, steps) {
  const timesOf = (some) => some.map((row) => times[row]);
  const pace = (some) => quantile(differences(timesOf(some)).filter((step) => step > 0), 0.5);
  const byTime = (some) => [...some].sort((a, b) => times[a] - times[b]);
  const jump = PAUSE_STEPS * pace(rows);
  const runs = cut(rows, (before, row) => times[row] < times[before] - jump);
  // Sorting moves a late row across few others. Two sessions on one clock it would interleave.
  const runOf = new Map(runs.flatMap((run, place) => run.map((row) => [row, place])));
  const moves = cut(byTime(rows), (before, row) => runOf.get(before) !== runOf.get(row)).length - 1;
  const span = Math.max(steps, MIN_ROWS);
  return (moves <= 10 * (runs.length - 1) ? [rows] : runs).map(byTime).flatMap((session) => {
    const spans = differences(timesOf(session), span);
    const pause = Math.max(quantile(spans, 0.1), PAUSE_STEPS * pace(session));
    return cut(session, (before, row) => times[row] - times[before] > pause);
  });
}

// A gap is filled on the line between its neighbors, unless a window would hold nothing else.
function fillGaps(values, stretch, steps, rows, column) {
  for (let first = 0, end; first < stretch.length; first = end + 1) {
    for (end = first; Number.isNaN(values[stretch[end]]); ) end++;
    if (end - first >= Math.min(Math.max(steps, MIN_ROWS), stretch.length)) {
      const { line } = rows[stretch[first]];
      throw new Error(`column ${column + 1} is empty for ${end - first} rows from line ${line}`);
    }
    const after = values[stretch[end] ?? stretch[first - 1]];
    const before = values[stretch[first - 1]] ?? after;
    for (let at = first; at < end; at++) {
      values[stretch[at]] = before + ((after - before) * (at - first + 1)) / (end - first + 1);
    }
  }
}

// Seconds and milliseconds are told apart, so the ratio is taken modulo powers of 1,000.
function checkRate(stretches, times, usual) {
  const longest = stretches.reduce((a, b) => (b.length > a.length ? b : a));
  if (!usual || new Set(longest.map((row) => times[row])).size < MIN_ROWS) return;
  const interval = (times[longest.at(-1)] - times[longest[0]]) / (longest.length - 1);
  if (interval === 1) return; // It only counts the rows.
  const ratio = interval / usual / 1000 ** Math.round(Math.log10(interval / usual) / 3);
  if (Math.max(ratio, 1 / ratio) > MAX_RATE_RATIO) {
    const [own, theirs] = [interval, usual].map((each) => Number(each.toPrecision(3)));
    throw new Error(
      `its clock moves by ${own} in each row, and in training it moved by ${theirs}: ` +
        "resample it to that rate",
    );
  }
}

// A list in parts, which start wherever `isApart` holds for two neighbors.
function cut(items, isApart) {
  const parts = [];
  items.forEach((item, place) => {
    if (!place || isApart(items[place - 1], item)) parts.push([]);
    parts.at(-1).push(item);
  });
  return parts;
}

function differences(values, distance = 1) {
  return values.slice(distance).map((value, place) => value - values[place]);
}

// Infinity if there are no values, so that nothing exceeds it.
function quantile(values, fraction) {
  return Float64Array.from(values).sort()[Math.floor(fraction * (values.length - 1))] ?? Infinity;
}
