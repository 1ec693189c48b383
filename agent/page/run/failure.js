import { errorText } from "../format.js";
import { write } from "../json.js";
import { h } from "../vendor/preact.js";

const MOST_DATA_CHARACTERS = 100_000;

/**
 * The error of a run or of an attempt, with its data and its trace.
 * @param {StepError} error @param {Exact} data @param {Child} [title]
 */
export function failure(error, data, title) {
  const text = write(data, MOST_DATA_CHARACTERS);
  return h(
    "section",
    { class: "card error" },
    title,
    h("pre", { class: "bad" }, errorText(error)),
    text !== "null" &&
      h("pre", {}, text.slice(0, MOST_DATA_CHARACTERS), text.length > MOST_DATA_CHARACTERS && "…"),
    error.trace &&
      h(
        "details",
        { open: true },
        h("summary", {}, "Trace"),
        h("pre", { tabindex: 0 }, error.trace),
      ),
  );
}
