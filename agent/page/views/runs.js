import { get, path, report, watch } from "../api.js";
import { badge, fill, h, link, menu, notice, table, unanswered } from "../dom.js";
import { moment, took } from "../format.js";

const STATUSES = ["any", "queued", "running", "succeeded", "failed", "cancelled"];

/** @param {RunSummary[]} runs */
export function runTable(runs) {
  if (!runs.length) return notice("No runs.");
  const row = (/** @type {RunSummary} */ run) => [
    h("code", {}, link("runs", run.id)),
    link("workflows", run.workflow),
    badge(run.status),
    moment(run.created_at),
    took(run),
  ];
  return table(["Run", "Workflow", "Status", "Started", ">Took"], runs.map(row));
}

/**
 * A live page of runs.
 * @param {AbortSignal} signal @param {URLSearchParams} query
 */
export function runList(signal, query) {
  const list = h("div");
  watch(
    signal,
    () => get(`${path`runs`}?${query}`, signal),
    ({ runs, next, missing_nodes }) => {
      const older = new URLSearchParams(query);
      older.set("cursor", next);
      older.delete("limit");
      const more =
        next && h("p", {}, h("a", { href: `#/runs?${older}`, "data-key": "older" }, "Older runs"));
      fill(list, unanswered(missing_nodes), runTable(runs), more);
    },
  );
  return list;
}

/** @type {View} */
export function runs(main, signal, _, query) {
  const [filters, list] = [h("div", { class: "controls" }), h("div")];
  let shown = new AbortController();
  signal.addEventListener("abort", () => shown.abort());
  const show = () => {
    shown.abort();
    shown = new AbortController();
    fill(list, runList(shown.signal, query));
  };
  // Not by the router, so that the menu keeps the focus.
  const narrow = (/** @type {string} */ name) => (/** @type {string} */ choice) => {
    choice ? query.set(name, choice) : query.delete(name);
    query.delete("cursor");
    history.replaceState(null, "", `#/runs?${query}`);
    show();
  };
  main.append(h("div", { class: "heading" }, h("h1", {}, "Runs"), filters), list);
  show();
  filters.append(menu("Status", STATUSES, query.get("status"), narrow("status")));
  get(path`workflows`, signal).then(
    ({ workflows }) => {
      const names = workflows.map((/** @type {{name: string}} */ it) => it.name);
      filters.prepend(
        menu("Workflow", ["any", ...names], query.get("workflow"), narrow("workflow")),
      );
    },
    (error) => signal.aborted || report(error),
  );
}
