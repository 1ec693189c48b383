// Tells how an action ended, whichever view is open by then.

import { useEvent } from "../live.js";
import { useState } from "../vendor/hooks.js";
import { h } from "../vendor/preact.js";
import { button } from "./parts.js";

/** How long a success is shown. A failure stays until it is dismissed. */
const SHOWN_MS = 6000;

/** @typedef {{text: string, isBad: boolean}} Announcement */

/** @param {string} text */
export function announce(text, isBad = false) {
  dispatchEvent(new CustomEvent("announce", { detail: { text, isBad } }));
}

export function Announcements() {
  const [shown, setShown] = useState(/** @type {Announcement[]} */ ([]));
  const dismiss = (/** @type {Announcement} */ one) =>
    setShown((all) => all.filter((it) => it !== one));
  useEvent("announce", ({ detail }) => {
    setShown((all) => [...all.filter((it) => it.isBad), detail]);
    if (!detail.isBad) setTimeout(() => dismiss(detail), SHOWN_MS);
  });
  const show = (/** @type {Announcement} */ one) =>
    h(
      "p",
      { class: one.isBad ? "notice bad" : "notice" },
      one.text,
      one.isBad && button("Dismiss", () => dismiss(one), { class: "plain" }),
    );
  return h("div", { id: "announcements", role: "status" }, shown.map(show));
}
