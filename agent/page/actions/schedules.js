// Pausing, resuming and backfilling a workflow's schedules.

import { path, post, query, send } from "../api.js";
import { count, moment } from "../format.js";
import { useLoaded } from "../live.js";
import { LoadState } from "../session.js";
import { notice, quiet, withValue } from "../ui/parts.js";
import { useState } from "../vendor/hooks.js";
import { h } from "../vendor/preact.js";
import { Action } from "./action.js";

/** @param {{workflow: string, pauses: boolean, onClose: () => void}} props */
export function Pause({ workflow, pauses, onClose }) {
  const verb = pauses ? "Pause" : "Resume";
  const act = async () => {
    const { warnings } = await post(path`workflows/${workflow}/schedules/${verb.toLowerCase()}`);
    return { text: [`${verb}d the schedules of ${workflow}.`, ...warnings].join(" ") };
  };
  const effect = pauses
    ? "They start no run until you resume them. Runs under way go on."
    : "They fire again from now on. To run what was skipped meanwhile, backfill it.";
  return h(
    Action,
    {
      title: `${verb} the schedules of ${workflow}?`,
      verb: `${verb} them`,
      progress: "Saving…",
      act,
      onClose,
    },
    h("p", {}, effect),
  );
}

/**
 * Lists the firings in a range of time, and starts those that have no run.
 * @param {{workflow: string, onClose: () => void}} props
 */
export function Backfill({ workflow, onClose }) {
  const [from, setFrom] = useState("");
  const [to, setTo] = useState("");
  const range =
    from &&
    to &&
    `${query({ from: new Date(from).toISOString(), to: new Date(to).toISOString() })}`;
  const url = `${path`workflows/${workflow}/schedules/backfill`}?${range}`;
  /** @type {Live<{range: string, plan: BackfillPlan | null}>} */
  const live = useLoaded(
    async () => ({ range, plan: range ? await post(`${url}&dry_run=true`) : null }),
    [range],
  );
  const plan = live.data?.range === range ? live.data.plan : null;

  // A firing's time is its run's key, so a repeat starts nothing more.
  const act = async () => {
    /** @type {BackfillPlan} */
    const { queued } = await post(url);
    return { text: `Queued ${count(queued, "firing")} of ${workflow}.` };
  };
  const bound = (
    /** @type {string} */ id,
    /** @type {string} */ label,
    /** @type {(time: string) => void} */ set,
  ) =>
    h(
      "label",
      {},
      label,
      h("input", {
        id,
        type: "datetime-local",
        required: true,
        max: "9999-12-31T23:59",
        onInput: withValue(set),
      }),
    );
  const item = (/** @type {BackfillPlan["firings"][0]} */ { scheduled_at, run }) =>
    h(
      "li",
      {},
      moment(scheduled_at),
      run &&
        h(
          "span",
          { class: "quiet" },
          " has ",
          h("a", { href: `#/runs/${run}` }, "a run"),
          " already",
        ),
    );
  return h(
    Action,
    {
      title: `Backfill ${workflow}`,
      verb: "Start them",
      progress: "Queueing…",
      act,
      isReady: Boolean(plan?.queued),
      onClose,
    },
    h("div", { class: "pair" }, bound("from", "From", setFrom), bound("to", "To", setTo)),
    quiet(
      `Both ends count. Times are in your time zone, ${Intl.DateTimeFormat().resolvedOptions().timeZone}.`,
    ),
    range && h(LoadState, { of: { ...live, data: plan } }),
    plan?.warnings.map((warning) => notice(`Warning: ${warning}.`, "warn")),
    plan &&
      h(
        "section",
        { id: "firings", class: "notice" },
        h("b", {}, `${count(plan.queued, "run")} to start, oldest first`),
        h("ul", {}, plan.firings.map(item)),
      ),
  );
}

/** @param {{workflow: string, onClose: () => void}} props */
export function StopBackfill({ workflow, onClose }) {
  const act = async () => {
    await send(path`workflows/${workflow}/schedules/backfill`, { method: "DELETE" });
    return { text: `Stopped the backfill of ${workflow}.` };
  };
  return h(
    Action,
    {
      title: `Stop the backfill of ${workflow}?`,
      verb: "Stop it",
      progress: "Stopping…",
      act,
      isDangerous: true,
      onClose,
    },
    h("p", {}, "The firings that still wait are dropped. Runs under way go on."),
  );
}
