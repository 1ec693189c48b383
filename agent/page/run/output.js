// A run's output: its JSON, and its bytes to save.

import { path, report, send } from "../api.js";
import { button, fill, h, notice } from "../dom.js";
import { size } from "../format.js";

const MOST_SHOWN_BYTES = 1 << 20;
const MOST_BUTTONS = 100;

/** @param {AbortSignal} signal @param {string} id */
export function outputView(signal, id) {
  const view = h("div", { id: "output" });
  const show = async (/** @type {Response} */ answer) => {
    const bytes = Number(answer.headers.get("Content-Length"));
    const whole = button("Save the run as JSON", () => save(path`runs/${id}`, `${id}.json`));
    if (bytes > MOST_SHOWN_BYTES) {
      answer.body?.cancel();
      return fill(view, notice(`It has ${size(bytes)}, which is too much to show.`), whole);
    }
    /** @type {Run} */
    const { output, blobs } = JSON.parse(await answer.text(), exactly);
    const saver = (/** @type {string} */ pointer) => {
      const keys = pointer
        .split("/")
        .slice(1)
        .map((key) => key.replaceAll("~1", "/").replaceAll("~0", "~"));
      const blob = keys.reduce((value, key) => value[key], /** @type {any} */ (output));
      const name = ["output", ...keys].join(".");
      return button(`Save ${name} (${size(blob.size)})`, () =>
        save(path`runs/${id}/blobs/${blob.$blob}`, name),
      );
    };
    const text = h("pre", { class: "card", tabindex: 0 }, JSON.stringify(output, null, 2));
    fill(view, text, h("div", { class: "controls" }, blobs.slice(0, MOST_BUTTONS).map(saver)));
  };
  send(path`runs/${id}`, { signal })
    .then(show)
    .catch((error) => signal.aborted || report(error));
  return view;
}

/**
 * Keeps the digits of integers that a JavaScript number would round.
 * @param {string} _ @param {unknown} value @param {{source: string}} [context]
 */
function exactly(_, value, context) {
  const isRounded = Number.isInteger(value) && !Number.isSafeInteger(value);
  return isRounded && context ? /** @type {any} */ (JSON).rawJSON(context.source) : value;
}

/**
 * A plain link would go without the token.
 * @param {string} url @param {string} name
 */
async function save(url, name) {
  try {
    const href = URL.createObjectURL(await (await send(url)).blob());
    h("a", { href, download: name }).click();
    URL.revokeObjectURL(href);
  } catch (error) {
    report(error);
  }
}
