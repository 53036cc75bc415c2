// A model's outputs as an answer. artifact/predicting.py does the same in Python.

/** The classes, labels, values or anomaly score in one sample's outputs. */
export function answerOf(outputs, { task, names, outputKind, threshold }) {
  // A mask may rule a class out with a logit of minus infinity.
  const checked = task === "classification" ? [largest(outputs)] : outputs;
  if (!checked.every(Number.isFinite)) throw new RangeError("the output is NaN or infinite");
  if (task === "anomaly") {
    return { label: outputs[0] > threshold ? "anomaly" : "normal", score: outputs[0] };
  }
  if (task === "regression") {
    return { values: Object.fromEntries(names.map((name, place) => [name, outputs[place]])) };
  }
  // Classes or labels that share a name count as one.
  const merge = task === "multilabel" ? Math.max : (a, b) => a + b;
  const merged = new Map();
  probabilitiesOf(Array.from(outputs), task, outputKind).forEach((probability, place) => {
    merged.set(names[place], merge(merged.get(names[place]) ?? 0, probability));
  });
  const ranked = [...merged].sort((a, b) => b[1] - a[1]);
  const likely = ranked.filter(([, probability]) => probability > 0.5).map(([name]) => name);
  const label = task === "multilabel" ? likely : ranked[0][0];
  return { label, probabilities: Object.fromEntries(ranked) };
}

function probabilitiesOf(outputs, task, kind) {
  const isSoftmax = kind === "probabilities" && task === "classification";
  const log = (value) => Math.log(Math.max(value, 2 ** -1022));
  const logitOf = (p) => (isSoftmax ? log(p) : log(p) - log(1 - p));
  const logits = kind === "logits" ? outputs : outputs.map(logitOf);
  if (task === "multilabel") return logits.map((logit) => 1 / (1 + Math.exp(-logit)));
  if (logits.length === 1) logits.unshift(0); // One output scores the second class.
  const peak = largest(logits);
  const odds = logits.map((logit) => Math.exp(logit - peak));
  const total = odds.reduce((a, b) => a + b);
  return odds.map((each) => each / total);
}

function largest(values) {
  return values.reduce((a, b) => Math.max(a, b));
}
