import { Start } from "../actions/start.js";
import { get, path } from "../api.js";
import { finder, groupBy, moment } from "../format.js";
import { useLive } from "../live.js";
import { LoadState, useSession } from "../session.js";
import { useDialog } from "../ui/dialog.js";
import { button, code, heading, link, notice, searchBox, table, unanswered } from "../ui/parts.js";
import { useState } from "../vendor/hooks.js";
import { h } from "../vendor/preact.js";

/** How many of the cluster's latest runs are read, and how many of them a workflow shows. */
const RECENT_RUNS = 200;
const MOST_MARKS = 12;

/** @type {View} */
export function Workflows() {
  const { mayAct } = useSession();
  const [dialog, open] = useDialog();
  const [search, setSearch] = useState("");
  /** @type {Live<{workflows: Deployed[]}>} */
  const live = useLive((signal) => get(path`workflows`, signal), []);
  /** @type {Live<RunPage>} */
  const recent = useLive((signal) => get(path`runs?limit=${RECENT_RUNS}`, signal), [], {
    pauseMs: 3000,
  });
  const runsOf = groupBy(recent.error ? [] : (recent.data?.runs ?? []), (run) => run.workflow);

  const row = (/** @type {Deployed} */ { name, version, deployed_at }) => ({
    key: name,
    cells: [
      link("workflows", name),
      runsOf.has(name) &&
        h("span", { class: "marks" }, runsOf.get(name)?.slice(0, MOST_MARKS).reverse().map(mark)),
      code(version),
      moment(deployed_at),
      mayAct && button("Start a run", () => open(Start, { workflow: name })),
    ],
  });
  const [all, matches] = [live.data?.workflows, finder(search)];
  const rows = all?.filter(({ name }) => matches(name)).map(row) ?? [];
  const none = all?.length
    ? "No workflow matches."
    : ["None is deployed yet. Deploy one with ", code("levada deploy FOLDER"), "."];
  return [
    heading(h("h1", {}, "Workflows"), searchBox("find", "Find a workflow", search, setSearch)),
    h(LoadState, { of: live }),
    all &&
      (rows.length
        ? table(["Workflow", "Recent runs", "Version", "Deployed", ">"], rows)
        : notice(none)),
    unanswered(recent.data?.missing_nodes ?? []),
    dialog,
  ];
}

/** @param {RunSummary} run */
function mark({ id, status, created_at }) {
  const title = `${status}, started ${moment(created_at)}`;
  return h("a", {
    key: id,
    href: `#/runs/${id}`,
    "data-status": status,
    title,
    "aria-label": title,
    tabindex: -1,
  });
}
