// Answers as elements. Names only ever become text nodes, never markup.

const SHOWN_CLASSES = 5;
const SHOWN_STRETCHES = 500;

/** An element with these properties and children, which may be strings. */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function note(text) {
  return element("p", { className: "note" }, text);
}

/** A name for use in a sentence, which then keeps its order if the name runs from right to left. */
export function isolated(name) {
  return `\u2068${name}\u2069`;
}

export function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

export function figure(value, digits = 5) {
  const isTiny = value !== 0 && Math.abs(value) < 1e-4;
  if (isTiny || Math.abs(value) >= 1e15) return value.toExponential(2);
  const whole = Math.abs(value).toFixed().length;
  return value.toLocaleString("en", { maximumSignificantDigits: Math.max(digits, whole) });
}

/** The elements that show one answer. */
export function answerView(answer) {
  if (MODEL.task === "regression") {
    return Object.entries(answer.values).map(([name, value]) =>
      element("div", {}, note(name), verdict(figure(value))),
    );
  }
  if (MODEL.task === "anomaly") {
    const scale = Math.max(answer.score, MODEL.threshold, Number.MIN_VALUE);
    const row = (name, value) => [name, Math.max(value / scale, 0), figure(value, 3)];
    const rows = [row("Score", answer.score), row("Threshold", MODEL.threshold)];
    return [verdict(answer.label, answer.label), bars(rows)];
  }
  const ranked = Object.entries(answer.probabilities).sort((a, b) => b[1] - a[1]);
  const count = Math.max(SHOWN_CLASSES, MODEL.task === "multilabel" ? answer.label.length : 0);
  const rows = ranked.slice(0, count).map(([name, p]) => [name, p, percent(p)]);
  return [verdict(labelOf(answer)), bars(rows)];
}

/** The same for all the answers of a file. `place` puts a stretch of it into words. */
export function answersView(answers, noun, place) {
  if (answers.length === 1) return answerView(answers[0]);
  const stretches = merged(answers);
  const rows = stretches.slice(0, SHOWN_STRETCHES).map((stretch) => {
    const { label, values } = stretch;
    const cells = [...(values ? [] : [label]), detailOf(stretch)];
    const where = element("td", { className: "figure" }, place(stretch));
    return element("tr", {}, where, ...cells.map((cell) => element("td", {}, cell)));
  });
  const titles = {
    classification: ["Class", "Probability"],
    multilabel: ["Labels", "Count"],
    regression: [MODEL.names.join("; ")],
    anomaly: ["Verdict", "Top score"],
  }[MODEL.task];
  const head = element("tr", {}, ...["Where", ...titles].map((title) => element("th", {}, title)));
  const list = element(
    "details",
    { open: stretches.length <= 8 || MODEL.task === "regression" },
    element("summary", {}, `All ${counted(answers.length, noun)}, in order`),
    element("table", {}, head, ...rows),
  );
  if (stretches.length > SHOWN_STRETCHES) {
    list.append(note(`Only the first ${SHOWN_STRETCHES} lines are shown.`));
  }
  return MODEL.task === "regression" ? [list] : [...tally(answers, noun), list];
}

function tally(answers, noun) {
  const counts = new Map();
  for (const label of answers.map(labelOf)) counts.set(label, (counts.get(label) ?? 0) + 1);
  const ranked = [...counts].sort((a, b) => b[1] - a[1]);
  const rows = ranked.map(([name, count]) => [name, count / answers.length, counted(count, noun)]);
  const share = (count) => `in ${figure(count)} of ${counted(answers.length, noun)}`;
  if (MODEL.task !== "anomaly") {
    const [[commonest, count]] = ranked;
    const words = element("span", {}, element("bdi", {}, commonest), ` ${share(count)}`);
    return [verdict(words), bars(rows.slice(0, SHOWN_CLASSES))];
  }
  const alarms = counts.get("anomaly");
  const usual = `About ${figure(100 * MODEL.falseAlarms, 2)}% of normal ${noun}s`;
  return [
    alarms ? verdict(`anomaly ${share(alarms)}`, "anomaly") : verdict("normal", "normal"),
    bars(rows),
    note(`${usual} also score above the threshold, which is ${figure(MODEL.threshold, 3)}.`),
  ];
}

// Neighbors with the same label become one stretch.
function merged(answers) {
  const stretches = [];
  for (const answer of answers) {
    const { start, end, values } = answer;
    const label = values ? null : labelOf(answer);
    if (values || stretches.at(-1)?.label !== label) {
      stretches.push({ start, label, values, answers: [] });
    }
    stretches.at(-1).end = end;
    stretches.at(-1).answers.push(answer);
  }
  return stretches;
}

function detailOf({ label, values, answers }) {
  if (values) return MODEL.names.map((name) => figure(values[name])).join("; ");
  if (MODEL.task === "multilabel") return figure(answers.length);
  if (MODEL.task === "anomaly") {
    return figure(answers.reduce((most, each) => Math.max(most, each.score), -Infinity), 3);
  }
  const total = answers.reduce((sum, each) => sum + each.probabilities[label], 0);
  return percent(total / answers.length);
}

function labelOf({ label }) {
  return Array.isArray(label) ? [...label].sort().join(", ") || "(no label)" : label;
}

function verdict(text, kind = "") {
  return element("p", { className: `verdict ${kind}`, dir: "auto" }, text);
}

function bars(rows) {
  const items = rows.map(([name, fraction, text]) => {
    const bar = element("div", {});
    bar.style.width = `${100 * fraction}%`;
    const value = element("span", { className: "figure" }, text);
    const track = element("div", { className: "track" }, bar);
    return element("li", {}, element("span", {}, name), value, track);
  });
  return element("ul", { className: "bars" }, ...items);
}

function percent(fraction) {
  return `${(100 * fraction).toFixed(1)}%`;
}
