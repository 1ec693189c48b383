// A live page of runs.

import { Bulk } from "../actions/bulk.js";
import { get, path } from "../api.js";
import { moment, took } from "../format.js";
import { useLive } from "../live.js";
import { LoadState, useSession } from "../session.js";
import { useDialog } from "../ui/dialog.js";
import { badge, button, code, link, notice, table, unanswered } from "../ui/parts.js";
import { useState } from "../vendor/hooks.js";
import { h } from "../vendor/preact.js";

/** @param {RunSummary} run */
export const canCancel = (run) => run.ended_at === null;
/** @param {RunSummary} run */
export const canRedrive = (run) => run.status === "failed" || run.status === "cancelled";

/**
 * `filter` is the query of the request. With `hasTicks`, runs can be chosen and acted on together.
 * @param {{filter: string, hasTicks?: boolean}} props
 */
export function RunList({ filter, hasTicks }) {
  const mayTick = useSession().mayAct && hasTicks;
  const [dialog, open] = useDialog();
  /** @type {Live<RunPage>} */
  const live = useLive((signal) => get(`${path`runs`}?${filter}`, signal), []);
  const [ticked, setTicked] = useState(/** @type {string[]} */ ([]));
  const {
    runs = [],
    next = null,
    missing_nodes = [],
  } = live.data ?? /** @type {Partial<RunPage>} */ ({});
  const chosen = runs.filter(({ id }) => ticked.includes(id));

  const tick = (/** @type {string} */ id) => {
    const checked = ticked.includes(id);
    const onChange = () =>
      setTicked(checked ? ticked.filter((other) => other !== id) : [...ticked, id]);
    return h("input", {
      id: `tick-${id}`,
      type: "checkbox",
      "aria-label": `Choose run ${id}`,
      checked,
      onChange,
    });
  };
  const row = (/** @type {RunSummary} */ run) => ({
    key: run.id,
    cells: [
      [mayTick && tick(run.id), code(link("runs", run.id))],
      link("workflows", run.workflow),
      [badge(run.status), note(run)],
      moment(run.created_at),
      took(run),
    ],
  });
  const bulk = (/** @type {"Cancel" | "Redrive"} */ verb, /** @type {RunSummary[]} */ runs) =>
    button(
      runs.length ? `${verb} ${runs.length}` : verb,
      () => open(Bulk, { verb, runs, onDone: () => setTicked([]) }),
      { disabled: !runs.length },
    );
  const hasAll = chosen.length === runs.length;
  const older = new URLSearchParams(filter);
  older.set("cursor", next ?? "");
  older.delete("limit");
  return [
    h(LoadState, { of: live }),
    unanswered(missing_nodes),
    mayTick &&
      runs.length > 0 &&
      h(
        "div",
        { class: "controls bulk" },
        h(
          "label",
          { class: "choice" },
          h("input", {
            id: "tick-all",
            type: "checkbox",
            checked: hasAll,
            onChange: () => setTicked(hasAll ? [] : runs.map(({ id }) => id)),
          }),
          `All ${runs.length} shown`,
        ),
        bulk("Redrive", chosen.filter(canRedrive)),
        bulk("Cancel", chosen.filter(canCancel)),
      ),
    live.data &&
      (runs.length
        ? table(["Run", "Workflow", "Status", "Started", ">Took"], runs.map(row), "runs")
        : notice("No runs.")),
    next && h("p", {}, h("a", { href: `#/runs?${older}` }, "Older runs")),
    dialog,
  ];
}

/** @param {RunSummary} run */
function note({ waiting_for = [], redrives }) {
  const others = waiting_for.length > 1 ? ` and ${waiting_for.length - 1} more` : "";
  if (waiting_for.length)
    return h("small", { class: "warn" }, ` waiting for ${waiting_for[0].signal}${others}`);
  return redrives > 0 && h("small", { class: "quiet" }, ` redrive ${redrives}`);
}
