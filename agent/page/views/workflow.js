import { Start } from "../actions/start.js";
import { get, path, statusOf } from "../api.js";
import { duration } from "../format.js";
import { Picture } from "../graph/picture.js";
import { useLive } from "../live.js";
import { RunList } from "../run/list.js";
import { LoadState, useSession } from "../session.js";
import { useDialog } from "../ui/dialog.js";
import { button, code, facts, heading, notice, unanswered } from "../ui/parts.js";
import { h } from "../vendor/preact.js";
import { ScheduleList } from "../workflow/schedules.js";
import { Versions } from "../workflow/versions.js";

const GRAPH_PAUSE_MS = 3000;
const LATEST_RUNS = "10";

/** @type {View} */
export function Workflow({ name }) {
  const { mayAct } = useSession();
  const [dialog, open] = useDialog();
  const planned = useLive((signal) => get(path`workflows/${name}/plan`, signal), []);
  const plan = planned.data;
  const filter = new URLSearchParams({ workflow: name });
  const isMissing = statusOf(planned.error) === 404;
  return [
    heading(
      h("h1", {}, name),
      mayAct &&
        button("Start a run", () => open(Start, { workflow: name }), {
          class: "primary",
          disabled: isMissing,
        }),
    ),
    isMissing ? notice("This workflow is not deployed.", "warn") : h(LoadState, { of: planned }),
    plan && [
      facts({
        Version: code(plan.version),
        Plan: `${plan.strategy}, revision ${plan.revision}`,
        Because: plan.reason,
        "Expected time": plan.estimated_seconds && duration(plan.estimated_seconds),
      }),
      plan.warnings.map((/** @type {string} */ warning) => notice(warning, "warn")),
      h(LiveGraph, { name, version: plan.version }),
    ],
    heading(h("h2", {}, "Latest runs"), h("a", { href: `#/runs?${filter}` }, "All its runs")),
    h(RunList, { filter: `${filter}&limit=${LATEST_RUNS}` }),
    plan && [
      h(ScheduleList, { workflow: name }),
      h(Versions, { workflow: name, active: plan.version }),
    ],
    dialog,
  ];
}

/** @param {{name: string, version: string}} props */
function LiveGraph({ name, version }) {
  /** @type {Live<WorkflowGraph>} */
  const live = useLive((signal) => get(path`workflows/${name}/graph`, signal), [version], {
    pauseMs: GRAPH_PAUSE_MS,
  });
  const graph = live.data;
  return [
    h(LoadState, { of: live }),
    graph && [unanswered(graph.missing_nodes), h(Picture, { key: graph.version, graph })],
  ];
}
