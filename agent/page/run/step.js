// All that is known of one attempt at a step.

import { getText, path, query } from "../api.js";
import { attemptName, duration, moment, size, stepName } from "../format.js";
import { parse, part } from "../json.js";
import { useLive } from "../live.js";
import { LoadState } from "../session.js";
import { Dialog } from "../ui/dialog.js";
import { badge, facts, nodeName, notice, quiet, unanswered } from "../ui/parts.js";
import { described, Value } from "../ui/value.js";
import { useMemo } from "../vendor/hooks.js";
import { h } from "../vendor/preact.js";
import { failure } from "./failure.js";
import { LogView } from "./logs.js";

/** @type {Record<string, string>} */
const TARGETS = { call: "Function", wait: "Signal", workflow: "Workflow" };

/**
 * After a recovery two attempts can have one name, so the time is part of it.
 * @param {Step} step
 */
export const identity = (step) => `${attemptName(step)} ${step.node} ${step.queued_at}`;

/**
 * It follows the attempt that was `opened` through the run's latest `steps`.
 * @param {{run: Run, opened: Step, steps: Step[], onClose: () => void}} props
 */
export function StepDialog({ run, opened, steps, onClose }) {
  const name = attemptName(opened);
  const namesakes = useMemo(
    () => steps.filter((it) => it.step === opened.step && attemptName(it) === name),
    [steps],
  );
  const found =
    namesakes.find((it) => identity(it) === identity(opened)) ??
    (opened.status === "queued" ? namesakes.at(-1) : null);
  const step = found ?? opened;
  const here = namesakes.filter(({ node }) => node === step.node);
  const until = here[here.indexOf(step) + 1]?.queued_at;
  return h(
    Dialog,
    { title: name, isWide: true, onClose },
    !found && notice("This attempt is no longer on record. Its node may be down.", "warn"),
    facts({
      Status: badge(found ? step.status : "unknown"),
      [TARGETS[step.kind] ?? ""]: step.target,
      Node: nodeName(step.node),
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
    h(Values, { run, step, rank: Math.max(here.indexOf(step), 0) }),
    step.kind === "call" &&
      h(LogView, { key: identity(step), run, only: { step, until: found ? until : undefined } }),
  );
}

/**
 * The attempt's error, arguments and result. `rank` tells it from those with its name and node.
 * @param {{run: Run, step: Step, rank: number}} props
 */
function Values({ run, step, rank }) {
  const place = query({ items: step.items.join(), turns: step.turns.join() });
  const live = useLive(
    (signal) => getText(`${path`runs/${run.id}/steps/${step.step}`}?${place}`, signal),
    [step.status, run.ended_at],
    {
      isFinal: (text) => !JSON.parse(text).missing_nodes.length,
    },
  );
  const record = useMemo(() => (live.data ? pick(live.data, step, rank) : null), [live.data, rank]);
  const error = record?.error ?? step.error;
  const { given, result } = record ?? {};
  const hasEnded = step.status === "succeeded" || step.status === "failed";
  return [
    error && failure(error, record?.errorData ?? "null"),
    h(LoadState, { of: live }),
    record && unanswered(record.missingNodes),
    h(
      "div",
      { class: "pair" },
      given && h(Value, { title: "Arguments", of: given }),
      result && h(Value, { title: "Result", of: result }),
    ),
    record &&
      hasEnded &&
      step.kind === "call" &&
      !given &&
      quiet("Its arguments are not on record. Those of a failed attempt are kept."),
    given &&
      (!given.isCut || given.url) &&
      step.kind === "call" &&
      step.status === "failed" && [
        quiet("To call it with these arguments on your machine:"),
        h(
          "pre",
          { class: "card command", tabindex: 0 },
          `levada call FOLDER ${step.target} --from ${run.id} --step '${stepName(step)}'`,
        ),
      ],
  ];
}

/**
 * Picks one attempt from the answer about a step.
 * @param {string} text @param {Step} step @param {number} rank
 */
function pick(text, step, rank) {
  /** @type {{attempts: (Attempt & {error: StepError | null})[], missing_nodes: string[]}} */
  const { attempts, missing_nodes } = JSON.parse(text);
  const isAlike = (/** @type {Attempt} */ it) =>
    it.attempt === step.attempt && it.redrive === step.redrive && it.node === step.node;
  const own = attempts.filter(isAlike)[rank];
  const exact = part(parse(text), "attempts", attempts.indexOf(own));
  const value = (/** @type {string} */ key) =>
    part(exact, key) === "null" ? null : described(part(exact, key));
  return {
    given: value("arguments"),
    result: value("result"),
    error: own?.error,
    errorData: part(exact, "error", "data"),
    missingNodes: missing_nodes,
  };
}
