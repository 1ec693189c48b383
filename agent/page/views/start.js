import { explain, path, send } from "../api.js";
import { dialog, h } from "../dom.js";

/**
 * Asks for the input, starts the run and goes to it.
 * @param {string} workflow
 */
export function askToStart(workflow) {
  const remembered = `input of ${workflow}`;
  const input = h("textarea", { id: "input", rows: 8, spellcheck: "false", autofocus: true });
  input.value = sessionStorage.getItem(remembered) ?? "{}";
  const files = h("input", { id: "files", type: "file", multiple: true });
  const field = h("input", { id: "field", placeholder: "name, or name[] for a list" });
  const problem = h("p", { class: "bad", role: "alert" });
  const start = h("button", { class: "primary" }, "Start");

  // The text goes as it is typed: parsing it here would round large numbers.
  const body = () => {
    if (!files.files?.length) return input.value;
    const form = new FormData();
    form.append("input", input.value.trim() || "{}");
    const isList = files.files.length > 1 && !field.value.endsWith("[]");
    for (const file of files.files) form.append(field.value + (isList ? "[]" : ""), file);
    return form;
  };
  const onsubmit = async (/** @type {Event} */ event) => {
    event.preventDefault();
    start.disabled = true;
    try {
      const answer = await send(path`workflows/${workflow}/runs`, { method: "POST", body: body() });
      location.hash = `#/runs/${(await answer.json()).id}`;
      if (input.value.length < 1e5) sessionStorage.setItem(remembered, input.value);
    } catch (error) {
      problem.textContent = explain(error);
      start.disabled = false;
    }
  };
  files.addEventListener("change", () => (field.required = Boolean(files.files?.length)));
  dialog(`Start ${workflow}`, () => [
    h(
      "form",
      { onsubmit },
      h("label", {}, "Input, as JSON", input),
      h(
        "div",
        { class: "pair" },
        h("label", {}, "Files, if any", files),
        h("label", {}, "The input's field for them", field),
      ),
      problem,
      start,
    ),
  ]);
}
