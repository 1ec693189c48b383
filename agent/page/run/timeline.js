// A run's steps, each with a bar. In a large run, those of a kind share a row until it is opened.

import { button, droppedNotices, fill, h, menu, notice, table, unanswered } from "../dom.js";
import { attemptName, clip, duration, errorText, groupBy, inRedrive, size } from "../format.js";
import { openStep } from "./step.js";

const MOST_PLAIN_ROWS = 40;
const ROWS_AT_ONCE = 200;
/** A group's bar is drawn in this many slices, however many steps it has. */
const SLICES = 200;
const HEADINGS = ["Step", "Node", ">Queue", ">Cold start", ">Run", ">Peak", ">In", ">Out"];

/** @typedef {Step & {start: number, end: number}} Placed */
/** @typedef {(import("../dom.js").Child | import("../dom.js").Child[])[]} Row */

export class Timeline {
  /** @type {Placed[]} */ steps = [];
  /** @type {Set<string>} */ opened = new Set();
  whole = 1;
  search = "";
  only = "";
  mostRows = ROWS_AT_ONCE;
  notes = h("div");
  rows = h("div", { class: "timeline" });

  /** @param {string} run */
  constructor(run) {
    this.run = run;
    const oninput = (/** @type {any} */ event) => this.change({ search: event.target.value });
    const controls = h(
      "div",
      { class: "controls" },
      h(
        "label",
        {},
        "Find",
        h("input", { type: "search", placeholder: "step, function or node", oninput }),
      ),
      menu("Show", ["all", "critical path", "failed", "running"], null, (only) =>
        this.change({ only }),
      ),
    );
    const key = (/** @type {string[]} */ [kind, text]) =>
      h("span", {}, h("i", { class: kind }), text);
    const parts = [
      ["queue", "queued"],
      ["cold", "cold start"],
      ["work", "running"],
      ["failed", "failed"],
    ];
    const legend = h(
      "p",
      { class: "legend" },
      h("span", {}, h("b", { class: "critical" }, "◆"), "critical path"),
      parts.map(key),
    );
    this.element = h(
      "section",
      {},
      h("div", { class: "heading" }, h("h2", {}, "Steps"), controls),
      this.notes,
      this.rows,
      legend,
    );
  }

  /** @param {Steps} answer */
  show({ steps, omitted, dropped, missing_nodes }) {
    this.steps = steps.map((step) => {
      const start = step.start_seconds;
      return {
        ...step,
        start,
        end: start + step.queue_seconds + step.cold_start_seconds + step.run_seconds,
      };
    });
    this.whole = this.steps.reduce((latest, step) => Math.max(latest, step.end), 1e-6);
    fill(
      this.notes,
      unanswered(missing_nodes),
      omitted > 0 && notice(`${omitted} more are on record; levada show --steps lists them.`),
      droppedNotices(dropped),
    );
    this.draw();
  }

  /** @param {Partial<Timeline>} settings */
  change(settings) {
    Object.assign(this, settings);
    this.draw();
  }

  draw() {
    const wanted = this.steps.filter(
      (step) =>
        (!this.only ||
          (this.only === "critical path" ? step.critical : step.status === this.only)) &&
        [attemptName(step), step.target ?? "", step.node].some((text) =>
          text.includes(this.search),
        ),
    );
    if (!wanted.length)
      return fill(
        this.rows,
        notice(this.steps.length ? "No step matches." : "No step is on record."),
      );
    const rows =
      wanted.length > MOST_PLAIN_ROWS
        ? this.grouped(wanted)
        : wanted.map((step) => () => this.row(step));
    const left = rows.length - this.mostRows;
    const showMore = () => this.change({ mostRows: this.mostRows + 5 * ROWS_AT_ONCE });
    fill(
      this.rows,
      table(
        [...HEADINGS, `0 to ${duration(this.whole)}`],
        rows.slice(0, this.mostRows).map((make) => make()),
      ),
      left > 0 && h("p", {}, button(`Show more (${left} left)`, showMore, { "data-key": "more" })),
    );
  }

  /** @param {Placed[]} steps @returns {(() => Row)[]} */
  grouped(steps) {
    let groups = groupBy(steps, (step) => inRedrive(step.step, step.redrive));
    if (groups.size > MOST_PLAIN_ROWS)
      groups = groupBy(steps, (step) => inRedrive(step.target ?? step.kind, step.redrive));
    return [...groups].flatMap(([name, members]) => {
      if (members.length === 1) return [() => this.row(members[0])];
      // A failure shows even while its group is closed.
      const shown = this.opened.has(name)
        ? members
        : members.filter((step) => step.error).slice(0, 3);
      return [
        () => this.groupRow(name, members),
        ...shown.map((step) => () => this.row(step, true)),
      ];
    });
  }

  /** @param {Placed} step @returns {Row} */
  row(step, isInGroup = false) {
    const name = attemptName(step);
    const open = {
      class: isInGroup ? "plain inner" : "plain",
      "data-key": `${name} ${step.queued_at}`,
      "data-status": step.status,
    };
    const state = step.error
      ? clip(errorText(step.error), 70)
      : step.status !== "succeeded" && step.status;
    /** @param {string} kind @param {number} from @param {number} length */
    const part = (kind, from, length) =>
      length > 0 &&
      h("i", { class: kind, "--left": from / this.whole, "--width": length / this.whole });
    return [
      [
        mark(step.critical),
        button(name, () => openStep(this.run, step), open),
        state && h("small", { class: step.error ? "bad" : "quiet" }, state),
      ],
      step.node,
      ...figures([step]),
      h(
        "span",
        { class: "track" },
        part("queue", step.start, step.queue_seconds),
        part("cold", step.start + step.queue_seconds, step.cold_start_seconds),
        part(step.error ? "failed" : "work", step.end - step.run_seconds, step.run_seconds),
      ),
    ];
  }

  /** @param {string} name @param {Placed[]} members @returns {Row} */
  groupRow(name, members) {
    const toggle = () => {
      this.opened.delete(name) || this.opened.add(name);
      this.draw();
    };
    const opener = {
      class: "plain group",
      "data-key": `group ${name}`,
      "aria-expanded": `${this.opened.has(name)}`,
    };
    const states = [...groupBy(members, (step) => step.status)].filter(
      ([status]) => status !== "succeeded",
    );
    const summary = [
      ...states.map(([status, steps]) => `${steps.length} ${status}`),
      "longest times, total bytes",
    ];
    const nodes = [...new Set(members.map((step) => step.node))];
    return [
      [
        mark(members.some((step) => step.critical)),
        button(`${name} × ${members.length}`, toggle, opener),
        h("small", { class: "quiet" }, summary.join("; ")),
      ],
      nodes.length > 1 ? `${nodes.length} nodes` : nodes[0],
      ...figures(members),
      h("span", { class: "track" }, this.slices(members)),
    ];
  }

  /**
   * Where steps overlap, running hides a cold start, and that hides queueing.
   * @param {Placed[]} steps
   */
  slices(steps) {
    const kinds = Array(SLICES).fill("");
    /** @param {string} kind @param {number} from @param {number} length */
    const paint = (kind, from, length) =>
      length > 0 &&
      kinds.fill(
        kind,
        Math.floor((from / this.whole) * SLICES),
        Math.ceil(((from + length) / this.whole) * SLICES),
      );
    for (const step of steps) paint("queue", step.start, step.queue_seconds);
    for (const step of steps)
      paint("cold", step.start + step.queue_seconds, step.cold_start_seconds);
    for (const step of steps) paint("work", step.end - step.run_seconds, step.run_seconds);
    const starts = [...kinds.keys()].filter((at) => kinds[at] !== kinds[at - 1]);
    return starts.map(
      (at, index) =>
        kinds[at] &&
        h("i", {
          class: kinds[at],
          "--left": at / SLICES,
          "--width": ((starts[index + 1] ?? SLICES) - at) / SLICES,
        }),
    );
  }
}

/** @param {boolean} isCritical */
function mark(isCritical) {
  return h(
    "b",
    {
      class: "critical",
      role: isCritical && "img",
      "aria-label": isCritical && "On the critical path",
    },
    isCritical && "◆",
  );
}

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
