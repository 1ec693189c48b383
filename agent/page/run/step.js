import { badge, dialog, facts, h } from "../dom.js";
import { attemptName, duration, errorText, moment, size } from "../format.js";
import { logView } from "./logs.js";

/** @type {Record<string, string>} */
const TARGETS = { call: "Function", wait: "Signal", workflow: "Workflow" };

/**
 * All that is known of one attempt.
 * @param {string} run @param {Step} step
 */
export function openStep(run, step) {
  dialog(attemptName(step), (closed) => [
    facts({
      Status: badge(step.status),
      [TARGETS[step.kind] ?? ""]: step.target,
      Node: step.node,
      Attempt: `${step.attempt}`,
      Redrive: step.redrive > 0 && `${step.redrive}`,
      "Queued at": moment(step.queued_at),
      "Critical path": step.critical && "yes",
    }),
    facts({
      Queue: duration(step.queue_seconds),
      "Cold start": duration(step.cold_start_seconds),
      Run: duration(step.run_seconds),
      "Peak memory": size(step.peak_bytes),
      In: size(step.input_bytes),
      Out: size(step.output_bytes),
    }),
    step.error && h("pre", { class: "card error bad" }, errorText(step.error)),
    step.kind === "call" && [h("h2", {}, "Logs"), logView(closed, run, step)],
  ]);
}
