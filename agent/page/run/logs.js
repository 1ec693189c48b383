// What functions printed, followed until the run ends.

import { get, path, watch } from "../api.js";
import { droppedNotices, fill, h, unanswered } from "../dom.js";
import { attemptName } from "../format.js";

const MOST_LINES = 5000;

/** @param {AbortSignal} signal @param {string} run @param {Step} [only] */
export function logView(signal, run, only) {
  const lines = h("div", { class: "card logs", role: "log", tabindex: 0, hidden: true });
  const note = h("p", { class: "quiet" });
  const missing = h("div", {});
  const query = new URLSearchParams(only && { step: only.step, items: only.items.join() });
  if (only) query.set("redrive", `${only.redrive}`);
  query.set("limit", `${MOST_LINES}`);
  let count = 0;
  /** @returns {Promise<Logs>} */
  const load = () => get(`${path`runs/${run}/logs`}?${query}`, signal);
  watch(signal, load, (page) => {
    query.set("cursor", page.next);
    const isAtEnd = lines.scrollTop + lines.clientHeight >= lines.scrollHeight - 4;
    for (const line of page.lines) {
      if (only && attemptName(line) !== attemptName(only)) continue;
      const time = new Date(line.at).toLocaleTimeString([], { hour12: false });
      const source = h(
        "span",
        { class: "quiet", title: line.node },
        only ? time : `${time} ${attemptName(line)}`,
      );
      lines.append(h("div", {}, source, " ", line.text));
      count += 1;
    }
    while (lines.childElementCount > MOST_LINES) lines.firstChild?.remove();
    lines.hidden = !count;
    if (isAtEnd) lines.scrollTop = lines.scrollHeight;
    const cut =
      count > MOST_LINES
        ? `These are the last ${MOST_LINES} lines. For all: levada logs ${run}`
        : "";
    const none = page.dropped.length ? "No line is on record." : "Nothing was printed.";
    note.textContent = count ? cut : none;
    fill(missing, unanswered(page.missing_nodes), droppedNotices(page.dropped));
    return page.ended && !page.more && !page.missing_nodes.length;
  });
  return h("div", {}, missing, lines, note);
}
