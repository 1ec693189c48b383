// The schedules of one workflow, or of all.

import { Backfill, Pause, StopBackfill } from "../actions/schedules.js";
import { get, path, query } from "../api.js";
import { moment } from "../format.js";
import { useLive } from "../live.js";
import { LoadState, useSession } from "../session.js";
import { useDialog } from "../ui/dialog.js";
import { badge, button, code, link, notice, table, unanswered } from "../ui/parts.js";
import { h } from "../vendor/preact.js";

const HEADINGS = ["Workflow", "When", "Next firing", "Last firing", ">Skipped", ">"];

/**
 * For a workflow that has no schedule, it shows nothing.
 * @param {{workflow?: string}} props
 */
export function ScheduleList({ workflow: only }) {
  const { mayAct } = useSession();
  const [dialog, open] = useDialog();
  /** @type {Live<{schedules: Schedule[], missing_nodes: string[]}>} */
  const live = useLive(
    (signal) => get(`${path`schedules`}?${query({ workflow: only })}`, signal),
    [],
    { pauseMs: 2000 },
  );
  const schedules = live.data?.schedules ?? [];
  if (only && !schedules.length && !live.error) return null;

  const row = (/** @type {Schedule} */ schedule, /** @type {number} */ at) => {
    const { workflow, id, cron, timezone, paused, next_at, last, skipped, backfilling } = schedule;
    const reasons = Object.entries(schedule.skipped_by_reason ?? {}).filter(([, number]) => number);
    // The buttons act on all of a workflow's schedules, so only its first row has them.
    const hasButtons = mayAct && schedules[at - 1]?.workflow !== workflow;
    const cells = [
      link("workflows", workflow),
      [code(cron), " ", h("span", { class: "quiet" }, timezone)],
      [
        paused ? badge("paused") : next_at && moment(next_at),
        Boolean(backfilling) &&
          h(
            "small",
            { class: "below" },
            `${backfilling} more to backfill `,
            mayAct && button("Stop", () => open(StopBackfill, { workflow }), { class: "plain" }),
          ),
      ],
      last
        ? [
            h("a", { href: `#/runs/${last.run}` }, moment(last.scheduled_at)),
            " ",
            badge(last.status ?? "unknown"),
          ]
        : h("span", { class: "quiet" }, skipped === null ? "unknown" : "none yet"),
      [
        `${skipped ?? "unknown"}`,
        reasons.map(([reason, number]) =>
          h("small", { class: "below quiet" }, `${reason.replace("_", " ")}: ${number}`),
        ),
      ],
      hasButtons &&
        h(
          "div",
          { class: "controls" },
          button("Pause", () => open(Pause, { workflow, pauses: true }), { disabled: paused }),
          button("Resume", () => open(Pause, { workflow, pauses: false }), { disabled: !paused }),
          button("Backfill", () => open(Backfill, { workflow })),
        ),
    ];
    return { key: `${workflow} ${id}`, cells: cells.slice(only ? 1 : 0) };
  };
  const none = notice([
    "No workflow has a schedule. Add ",
    code("schedules"),
    " to a ",
    code("levada.yaml"),
    ".",
  ]);
  return h(
    "section",
    { id: "schedules" },
    only && h("h2", {}, "Schedules"),
    h(LoadState, { of: live }),
    live.data && [
      unanswered(live.data.missing_nodes),
      schedules.length ? table(HEADINGS.slice(only ? 1 : 0), schedules.map(row)) : !only && none,
    ],
    dialog,
  );
}
