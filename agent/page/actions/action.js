// The dialog behind every button that changes something. It asks first, sends one request at a
// time, and says how that ended.

import { explain, isInDoubt } from "../api.js";
import { refresh } from "../live.js";
import { announce } from "../ui/announcements.js";
import { Dialog } from "../ui/dialog.js";
import { useLayoutEffect, useRef, useState } from "../vendor/hooks.js";
import { h } from "../vendor/preact.js";

const IN_DOUBT =
  "It may have worked all the same. Trying again is safe: it will not be done twice.";

/**
 * @typedef {object} Outcome
 * @property {string} text What was done.
 * @property {string} [run] A run to open next.
 */

/**
 * @param {object} props
 * @param {string} props.title
 * @param {string} props.verb The text of the button that acts.
 * @param {string} props.progress What to say until the answer comes.
 * @param {(form: HTMLFormElement) => Promise<Outcome>} props.act It must be safe to repeat.
 * @param {boolean} [props.isDangerous]
 * @param {boolean} [props.isReady] False keeps the button from acting.
 * @param {Child} [props.aside] Shown beside the button.
 * @param {() => void} props.onClose
 * @param {Child} props.children
 */
export function Action({
  title,
  verb,
  progress,
  act,
  isDangerous,
  isReady = true,
  aside,
  onClose,
  children,
}) {
  const [{ isBusy, problem }, setState] = useState({ isBusy: false, problem: "" });
  // State changes only at the next redraw, and a second press may come before that.
  const now = useRef({ isOpen: true, isBusy: false }).current;
  useLayoutEffect(() => () => void (now.isOpen = false), []);

  const onSubmit = async (/** @type {SubmitEvent} */ event) => {
    event.preventDefault();
    if (now.isBusy || !isReady) return;
    now.isBusy = true;
    setState({ isBusy: true, problem: "" });
    try {
      const { text, run } = await act(/** @type {HTMLFormElement} */ (event.target));
      announce(text);
      if (now.isOpen && run) location.hash = `#/runs/${run}`;
      onClose();
    } catch (error) {
      const problem = isInDoubt(error) ? `${explain(error)} ${IN_DOUBT}` : explain(error);
      if (!now.isOpen) announce(`${title}: ${problem}`, true);
      now.isBusy = false;
      setState({ isBusy: false, problem });
    }
    refresh();
  };
  // A complaint about what was typed is out of date once that changes.
  const onInput = () => problem && !problem.endsWith(IN_DOUBT) && setState({ isBusy, problem: "" });
  return h(
    Dialog,
    { title, onClose },
    h(
      "form",
      { onSubmit, onInput },
      children,
      problem && h("p", { class: "notice bad", role: "alert" }, problem),
      h(
        "div",
        { class: "controls footer" },
        h(
          "button",
          { class: isDangerous ? "primary danger" : "primary", disabled: isBusy || !isReady },
          verb,
        ),
        aside,
        h("span", { class: "quiet", role: "status" }, isBusy && progress),
      ),
    ),
  );
}
