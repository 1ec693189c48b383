// The bars of a timeline. `whole` is the number of seconds that its width stands for.

import { h } from "../vendor/preact.js";

/** A group's bar is drawn in this many slices, however many steps it has. */
const SLICES = 200;
/** The phases by their classes. Where steps overlap, a later phase hides an earlier one. */
const PHASES = new Map([
  ["queue", "queued"],
  ["cold", "cold start"],
  ["work", "running"],
  ["failed", "failed"],
]);

export const LEGEND = [
  h("span", {}, h("b", { class: "critical" }, "◆"), "critical path"),
  ...[...PHASES].map(([phase, text]) => h("span", {}, h("i", { class: phase }), text)),
];

/** @param {Step} step */
export const endOf = (step) =>
  step.start_seconds + step.queue_seconds + step.cold_start_seconds + step.run_seconds;

/** @param {Step} step */
function phasesOf({ start_seconds, queue_seconds, cold_start_seconds, run_seconds, error }) {
  const phases = [
    { phase: "queue", from: start_seconds, length: queue_seconds },
    { phase: "cold", from: start_seconds + queue_seconds, length: cold_start_seconds },
    {
      phase: error ? "failed" : "work",
      from: start_seconds + queue_seconds + cold_start_seconds,
      length: run_seconds,
    },
  ];
  return phases.filter(({ length }) => length > 0);
}

/** @param {{phase: string, from: number, length: number}[]} parts @param {number} whole */
const track = (parts, whole) =>
  h(
    "span",
    { class: "track" },
    parts.map(({ phase, from, length }) =>
      h("i", { class: phase, style: { "--left": from / whole, "--width": length / whole } }),
    ),
  );

/** @param {Step} step @param {number} whole */
export const bar = (step, whole) => track(phasesOf(step), whole);

/** @param {Step[]} steps @param {number} whole */
export function groupBar(steps, whole) {
  const [slices, parts] = [Array(SLICES).fill(""), steps.flatMap(phasesOf)];
  for (const painted of PHASES.keys()) {
    for (const { phase, from, length } of parts) {
      if (phase === painted)
        slices.fill(
          phase,
          Math.floor((from / whole) * SLICES),
          Math.ceil(((from + length) / whole) * SLICES),
        );
    }
  }
  const starts = [...slices.keys()].filter((at) => slices[at] !== slices[at - 1]);
  const runs = starts.map((from, at) => ({
    phase: slices[from],
    from,
    length: (starts[at + 1] ?? SLICES) - from,
  }));
  return track(
    runs.filter(({ phase }) => phase),
    SLICES,
  );
}
