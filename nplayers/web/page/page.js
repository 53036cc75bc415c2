// The page: it takes files or the camera's frames, or else shows a form.

import { load } from "../module/model.js";
import { showForm } from "./form.js";
import { answersView, answerView, counted, element, figure, isolated, note } from "./views.js";

const NAMED_CLASSES = 10;
// The pause between two of the camera's frames, which keeps a phone cool.
const FRAME_MILLISECONDS = 150;
const CAMERA_PROBLEMS = {
  NotAllowedError: "allow this page to use it",
  NotFoundError: "none was found",
  NotReadableError: "another program may be using it",
};

const byId = (id) => document.getElementById(id);
const results = byId("results");

try {
  const model = await load();
  byId("purpose").textContent = purpose();
  if (model.columns) showForm(model, byId("row"), results);
  else showChooser(model);
} catch (error) {
  byId("purpose").replaceWith(problem(`This page cannot run here: ${error.message}.`));
}

function purpose() {
  const kind = MODEL.image ? "an image" : MODEL.audio ? "a sound" : "a signal";
  const sample = MODEL.columns || MODEL.inputShape.length === 1 ? "a row of values" : kind;
  const names = [...new Set(MODEL.names)].map(isolated);
  const count = figure(names.length);
  const listed = (type, otherwise) =>
    names.length > NAMED_CLASSES ? otherwise : new Intl.ListFormat("en-GB", { type }).format(names);
  const unnamed = names.length > 1 ? `${count} values` : "a value";
  const values = MODEL.classes ? listed("conjunction", unnamed) : unnamed;
  const gaps = MODEL.columns && MODEL.fillsGaps ? " Leave empty what you do not know." : "";
  const sentence = {
    classification: `Classifies ${sample} as ${listed("disjunction", `one of ${count} classes`)}.`,
    multilabel: `Labels ${sample} with any of ${listed("conjunction", `${count} labels`)}.`,
    regression: `Predicts ${values} from ${sample}.`,
    anomaly: `Tells whether ${sample} is normal or an anomaly.`,
  };
  return sentence[MODEL.task] + gaps;
}

function showChooser(model) {
  const [button, accept, hint] = wanted();
  const input = Object.assign(byId("files"), { accept });
  Object.assign(byId("choose"), { textContent: button, onclick: () => input.click() });
  byId("hint").textContent = hint;
  byId("chooser").hidden = false;
  document.body.classList.toggle("images", Boolean(MODEL.image));

  // One file at a time, since a decoded photograph can take 100 MB.
  let queue = Promise.resolve();
  const take = (files) => {
    const cards = files.map((file) => card(file.name, note("Working…")));
    results.prepend(...cards);
    files.forEach((file, place) => (queue = queue.then(() => showFile(model, file, cards[place]))));
  };
  const takeFrom = (event, { files }) => {
    event.preventDefault();
    if (files.length) take([...files]);
    else results.prepend(card("Not a file", problem("Save it as a file first, and choose that.")));
  };
  input.onchange = () => {
    take([...input.files]);
    input.value = ""; // Or choosing the same file again would not count as a change.
  };
  document.onpaste = (event) => takeFrom(event, event.clipboardData);
  document.ondragover = document.ondragleave = document.ondrop = (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", event.type === "dragover");
    if (event.type === "drop") takeFrom(event, event.dataTransfer);
  };
  if (MODEL.image && navigator.mediaDevices) offerCamera(model, byId("camera"));
}

// The button's text, the types that it offers, and a hint.
function wanted() {
  if (MODEL.image) return ["Choose images", "image/*", "You can also drop or paste images here."];
  const drop = "You can also drop files here.";
  if (MODEL.audio) {
    const { steps, sample_rate: rate, hop } = MODEL.audio;
    const part = hop ? "a window of" : "the loudest";
    const hint = `The model hears ${part} ${figure(steps / rate, 3)} s${hop ? " at a time" : ""}.`;
    return ["Choose WAV files", ".wav,audio/wav", `${hint} ${drop}`];
  }
  const { columns, width } = MODEL.csv;
  const [count, steps] = MODEL.inputShape;
  const isNamed = columns && !width;
  const content = isNamed
    ? `the columns ${columns.map(isolated).join(", ")}`
    : counted(count, "column");
  const layout =
    columns || (steps && count > 1)
      ? `A file needs ${content}, with a row for each step.`
      : `Each line of a file is one sample of ${counted(steps ?? count, "number")}.`;
  return ["Choose CSV files", ".csv,.tsv,.txt", `${layout} ${drop}`];
}

async function showFile(model, file, shown) {
  try {
    const parts = MODEL.image ? await imageParts(model, file) : await recordingParts(model, file);
    shown.lastChild.replaceWith(...parts);
  } catch (error) {
    shown.lastChild.replaceWith(problem(`This file cannot be used: ${error.message}.`));
  }
}

async function imageParts(model, file) {
  const answer = await model.predict(file);
  const image = element("img", { src: URL.createObjectURL(file), alt: "", loading: "lazy" });
  return [image, ...answerView(answer)];
}

async function recordingParts(model, file) {
  const answers = await model.predictFile(file);
  const [first] = answers;
  if (MODEL.audio) {
    const seconds = (step) => (step / MODEL.audio.sample_rate).toFixed(2);
    const place = ({ start, end }) => `${seconds(start)}–${seconds(end)} s`;
    const player = element("audio", { src: URL.createObjectURL(file), controls: true });
    const heard = answers.length === 1 ? [note(`The model heard ${place(first)}.`)] : [];
    return [...answersView(answers, "window", place), ...heard, player];
  }
  const place = ({ start, end }) => (end > start + 1 ? `rows ${start + 1}–${end}` : `row ${end}`);
  const [rows, steps] = [first.end - first.start, MODEL.inputShape.at(-1)];
  const parts = answersView(answers, rows > 1 ? "window" : "sample", place);
  if (rows > 1 && rows < steps) {
    parts.push(note(`It has ${rows} of the model's ${steps} rows, so its last one is repeated.`));
  }
  return parts;
}

function offerCamera(model, button) {
  let stream = null;
  const stop = () => {
    stream?.getTracks().forEach((track) => track.stop());
    stream = null;
    button.textContent = "Use the camera";
  };

  async function watch(shown) {
    const video = element("video", { muted: true, playsInline: true, srcObject: stream });
    // A screen reader would otherwise announce several answers a second.
    const answer = element("div", { className: "answer", ariaLive: "off" });
    shown.lastChild.replaceWith(video, answer);
    await video.play();
    while (stream?.active && stream === video.srcObject) {
      answer.replaceChildren(...answerView(await model.predict(video)));
      await new Promise((resolve) => setTimeout(resolve, FRAME_MILLISECONDS));
    }
    if (stream === video.srcObject) throw new Error("it was disconnected");
    shown.remove();
  }

  let isAsking = false;
  button.hidden = false;
  button.onclick = async () => {
    if (stream || isAsking) return stop();
    const shown = card("Camera", note("Waiting for the camera…"));
    results.prepend(shown);
    try {
      isAsking = true;
      const asked = navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
      stream = await asked.finally(() => (isAsking = false));
      button.textContent = "Stop the camera";
      await watch(shown);
    } catch (error) {
      stop();
      const reason = CAMERA_PROBLEMS[error.name] ?? error.message;
      shown.replaceChildren(shown.firstChild, problem(`The camera cannot be used: ${reason}.`));
    }
  };
}

function card(title, content) {
  return element("article", { className: "card" }, element("h2", {}, title), content);
}

function problem(text) {
  return element("p", { className: "problem", role: "alert" }, text);
}
