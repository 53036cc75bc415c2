// The form for a table's row.

import { cellValue, isFar } from "../module/tables.js";
import { answerView, element, figure, note } from "./views.js";

/** Fill `form` with a field for each column, and show its answers in `results`. */
export function showForm(model, form, results) {
  const fields = model.columns.map(fieldFor);
  form.querySelector("#fields").append(...fields.map((field) => field.whole));
  form.hidden = false;
  document.body.className = "form";
  const show = (...children) =>
    results.replaceChildren(element("article", { className: "card" }, ...children));
  const invite = () => show(note("Fill in the form and press Predict."));
  invite();
  form.oninput = invite; // An answer must not stand beside values that it is not for.

  form.onsubmit = async (event) => {
    event.preventDefault();
    const sample = Float32Array.from(fields, (field) => field.read());
    const faulty = form.querySelector('[aria-invalid="true"]');
    if (faulty) return faulty.focus();
    try {
      if (sample.every(Number.isNaN)) throw new Error("fill in at least one field");
      show(...answerView(await model.predict(sample)));
    } catch (error) {
      show(element("p", { className: "problem" }, `There is no answer: ${error.message}.`));
    }
    results.scrollIntoView({ block: "nearest" });
  };
}

function fieldFor(column, place) {
  const { name, categories, range, unit } = column;
  const id = `field-${place}`;
  const input = categories ? element("select", { id }) : element("input", { id, type: "text" });
  if (categories) {
    input.append(new Option("(unknown)", ""), ...categories.map((each) => new Option(each, each)));
  } else if (range) {
    input.placeholder = range.map((end) => String(end)).join(" to ");
    // A phone's keypad for decimals has no minus sign.
    if (range[0] > 0) input.inputMode = "decimal";
  }
  const remark = element("p", { id: `${id}-note`, className: "note" });
  input.setAttribute("aria-describedby", remark.id);
  const label = element("label", { htmlFor: id }, unit ? `${name} (${unit})` : name);

  function tell(text, isFaulty) {
    remark.textContent = text;
    remark.classList.toggle("problem", isFaulty);
    input.setAttribute("aria-invalid", isFaulty);
  }

  function read() {
    try {
      const value = cellValue(input.value, column);
      if (Number.isNaN(value) && !MODEL.fillsGaps) throw new Error("The model needs this value");
      const isOdd = range && isFar(value, range);
      const usual = range?.map((end) => figure(end)).join(" to ");
      tell(isOdd ? `This is far from the ${usual} of training. Is the unit the same?` : "", false);
      return value;
    } catch (error) {
      tell(`${error.message}.`, true);
      return NaN;
    }
  }

  input.oninput = () => tell("", false);
  return { whole: element("div", {}, label, input, remark), read };
}
