// A run's steps, each with a bar. In a large run, those of a kind share a row until it is opened.

import {
  attemptName,
  clip,
  count,
  duration,
  errorText,
  finder,
  groupBy,
  inRedrive,
  size,
} from "../format.js";
import { LoadState } from "../session.js";
import {
  button,
  droppedNotices,
  heading,
  menu,
  nodeName,
  notice,
  searchBox,
  table,
  unanswered,
} from "../ui/parts.js";
import { useMemo, useState } from "../vendor/hooks.js";
import { h } from "../vendor/preact.js";
import { bar, endOf, groupBar, LEGEND } from "./bars.js";
import { identity } from "./step.js";

const MOST_PLAIN_ROWS = 40;
const ROWS_AT_FIRST = 200;
const MORE_ROWS = 1000;
/** How many of its failures a group shows while it is closed. */
const FAILURES_SHOWN = 3;
const HEADINGS = ["Step", "Node", ">Queue", ">Cold start", ">Run", ">Peak", ">In", ">Out"];
const KINDS = [["", "all"], ["critical", "critical path"], ["failed"], ["running"]];

/** @typedef {{step: Step, isInGroup: boolean} | {group: string, members: Step[]}} Row */

/** @param {{live: Live<Steps>, onOpen: (step: Step) => void}} props */
export function Timeline({ live, onOpen }) {
  const [search, setSearch] = useState("");
  const [kind, setKind] = useState("");
  const [opened, setOpened] = useState(/** @type {string[]} */ ([]));
  const [most, setMost] = useState(ROWS_AT_FIRST);
  const {
    steps = [],
    omitted = 0,
    dropped = [],
    missing_nodes = [],
  } = live.data ?? /** @type {Partial<Steps>} */ ({});

  const contents = useMemo(() => {
    const matches = finder(search);
    const wanted = steps.filter(
      (step) =>
        (!kind || (kind === "critical" ? step.critical : step.status === kind)) &&
        matches(attemptName(step), step.target, step.node, step.error && errorText(step.error)),
    );
    if (!wanted.length)
      return live.data && notice(steps.length ? "No step matches." : "No step is on record.");
    const whole = steps.reduce((latest, step) => Math.max(latest, endOf(step)), 1e-6);
    const toggle = (/** @type {string} */ group) =>
      setOpened(
        opened.includes(group) ? opened.filter((other) => other !== group) : [...opened, group],
      );
    const draw = (/** @type {Row} */ row) =>
      "step" in row
        ? stepRow(row.step, row.isInGroup, whole, onOpen)
        : groupRow(row.group, row.members, whole, opened.includes(row.group), toggle);
    const rows = arrange(wanted, opened);
    return [
      table([...HEADINGS, `0 to ${duration(whole)}`], rows.slice(0, most).map(draw), "timeline"),
      rows.length > most &&
        h(
          "p",
          {},
          button(`Show more (${rows.length - most} left)`, () => setMost(most + MORE_ROWS)),
        ),
      h(
        "p",
        { class: "legend" },
        LEGEND,
        wanted.length < steps.length &&
          h("span", {}, `${wanted.length} of ${count(steps.length, "step")} match`),
      ),
    ];
  }, [live.data, search, kind, opened, most]);

  return h(
    "section",
    { id: "steps" },
    heading(
      h("h2", {}, "Steps"),
      menu("show", "Show", KINDS, kind, setKind),
      searchBox("find-step", "Find a step, node or error", search, setSearch),
    ),
    h(LoadState, { of: live }),
    unanswered(missing_nodes),
    omitted > 0 &&
      notice(
        `${count(omitted, "more step")} are on record, and are not searched. “levada show --steps” lists them.`,
      ),
    droppedNotices(dropped),
    contents,
  );
}

/**
 * @param {Step[]} steps
 * @param {string[]} opened The groups whose members all show.
 * @returns {Row[]}
 */
function arrange(steps, opened) {
  if (steps.length <= MOST_PLAIN_ROWS) return steps.map((step) => ({ step, isInGroup: false }));
  let groups = groupBy(steps, (step) => inRedrive(step.step, step.redrive));
  if (groups.size > MOST_PLAIN_ROWS)
    groups = groupBy(steps, (step) => inRedrive(step.target ?? step.kind, step.redrive));
  return [...groups].flatMap(([group, members]) => {
    if (members.length === 1)
      return /** @type {Row[]} */ ([{ step: members[0], isInGroup: false }]);
    const shown = opened.includes(group)
      ? members
      : members.filter((step) => step.error).slice(0, FAILURES_SHOWN);
    return [{ group, members }, ...shown.map((step) => ({ step, isInGroup: true }))];
  });
}

/**
 * @param {Step} step
 * @param {boolean} isInGroup
 * @param {number} whole
 * @param {(step: Step) => void} onOpen
 */
function stepRow(step, isInGroup, whole, onOpen) {
  const state = step.error
    ? clip(errorText(step.error), 70)
    : step.status !== "succeeded" && step.status;
  const name = h(
    "div",
    { class: isInGroup ? "name inner" : "name" },
    mark(step.critical),
    button(attemptName(step), () => onOpen(step), { class: "plain", "data-status": step.status }),
    state && h("small", { class: step.error ? "bad" : "quiet" }, state),
  );
  return {
    key: identity(step),
    cells: [name, nodeName(step.node), ...figures([step]), bar(step, whole)],
  };
}

/**
 * @param {string} group
 * @param {Step[]} members
 * @param {number} whole
 * @param {boolean} isOpen
 * @param {(group: string) => void} toggle
 */
function groupRow(group, members, whole, isOpen, toggle) {
  const states = [...groupBy(members, (step) => step.status)].filter(
    ([status]) => status !== "succeeded",
  );
  const summary = [
    ...states.map(([status, steps]) => `${steps.length} ${status}`),
    "longest times, total bytes",
  ];
  const nodes = [...new Set(members.map((step) => step.node))];
  const name = h(
    "div",
    { class: "name" },
    mark(members.some((step) => step.critical)),
    button(`${group} × ${members.length}`, () => toggle(group), {
      class: "plain group repeats",
      "aria-expanded": `${isOpen}`,
    }),
    h("small", { class: "quiet" }, summary.join("; ")),
  );
  const where = nodes.length > 1 ? `${nodes.length} nodes` : nodeName(nodes[0]);
  return {
    key: `group ${group}`,
    cells: [name, where, ...figures(members), groupBar(members, whole)],
  };
}

/** @param {boolean} isCritical */
const mark = (isCritical) =>
  h(
    "b",
    isCritical
      ? { class: "critical", role: "img", "aria-label": "On the critical path" }
      : { class: "critical" },
    isCritical && "◆",
  );

/** @param {Step[]} steps */
function figures(steps) {
  /** @typedef {(step: Step) => number} Figure */
  const most = (/** @type {Figure} */ of) =>
    steps.reduce((found, step) => Math.max(found, of(step)), 0);
  const sum = (/** @type {Figure} */ of) => steps.reduce((found, step) => found + of(step), 0);
  return [
    duration(most((step) => step.queue_seconds)),
    duration(most((step) => step.cold_start_seconds)),
    duration(most((step) => step.run_seconds)),
    size(most((step) => step.peak_bytes ?? 0)),
    size(sum((step) => step.input_bytes)),
    size(sum((step) => step.output_bytes)),
  ];
}
