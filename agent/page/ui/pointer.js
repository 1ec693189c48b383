// Makes a click land on what the user aimed at.

import { options } from "../vendor/preact.js";

/** A press holds redraws up for no longer than this, since a browser may not report its end. */
const LONGEST_HOLD_MS = 1500;

export function guardPointer() {
  holdRedrawsWhilePressed();
  // The second click of a double click would land on whatever the first has brought there.
  addEventListener(
    "click",
    (event) => {
      const control = event.target instanceof Element && event.target.closest("button, a");
      if (event.detail < 2 || !control || control.matches(".repeats")) return;
      event.preventDefault();
      event.stopPropagation();
    },
    { capture: true },
  );
}

/** A row that moved between press and release would lose its click. */
function holdRedrawsWhilePressed() {
  /** @type {(() => void)[] | null} */
  let held = null;
  let timer = 0;
  const release = () => {
    const redraws = held ?? [];
    held = null;
    for (const redraw of redraws) redraw();
  };
  const releaseAfter = (/** @type {number} */ ms) => {
    clearTimeout(timer);
    timer = setTimeout(release, ms);
  };
  options.debounceRendering = (redraw) => (held ? held.push(redraw) : queueMicrotask(redraw));
  addEventListener("pointerdown", (event) => {
    if (event.target instanceof HTMLSelectElement) return;
    held ??= [];
    releaseAfter(LONGEST_HOLD_MS);
  });
  addEventListener("click", release);
  // Not every press ends in a click.
  for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => releaseAfter(0));
}
