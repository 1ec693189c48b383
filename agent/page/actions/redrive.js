import { get, path, post, query, Refusal, statusOf } from "../api.js";
import { count } from "../format.js";
import { useLoaded } from "../live.js";
import { LoadState } from "../session.js";
import { code, menu, quiet } from "../ui/parts.js";
import { useState } from "../vendor/hooks.js";
import { h } from "../vendor/preact.js";
import { Action } from "./action.js";

/** @typedef {{version?: string, from?: string}} How */

/**
 * Redrives a run, unless that has happened since `run` was read.
 * @param {RunSummary} run @param {How} how
 */
export async function redriveOnce({ id, redrives }, how) {
  try {
    await post(`${path`runs/${id}/redrive`}?${query({ ...how, redrives })}`);
    return `Redrove run ${id}.`;
  } catch (error) {
    const now = statusOf(error) === 409 && (await get(path`runs/${id}?output=false`));
    if (now && now.redrives > redrives)
      return `Run ${id} had been redriven already, so nothing more was done.`;
    throw error;
  }
}

/** @param {RunSummary} run @param {How} how @returns {Promise<RedrivePreview>} */
const preview = (run, how) =>
  post(`${path`runs/${run.id}/redrive`}?${query({ ...how, dry_run: true })}`);

/**
 * Shows what a redrive would keep, and does it.
 * @param {{run: RunSummary, onClose: () => void}} props
 */
export function Redrive({ run, onClose }) {
  const [version, setVersion] = useState("");
  const [from, setFrom] = useState("");
  const [hasActed, setActed] = useState(false);
  /** @type {Live<{workflows: Deployed[]}>} */
  const deployed = useLoaded((signal) => get(path`workflows`, signal), []);
  const latest = deployed.data?.workflows.find(({ name }) => name === run.workflow)?.version;
  const how = { version, from };
  const previewed = useLoaded(async () => ({ how, ...(await preview(run, how)) }), [version, from]);
  const [any, shown] = [previewed.data, previewed.data?.how];
  const plan = shown?.version === version && shown.from === from ? any : null;

  const act = async () => {
    // Once a request may have arrived, the run can no longer be previewed.
    if (version && !hasActed && (await preview(run, how)).version !== plan?.version) {
      throw new Refusal(
        409,
        "another version has been deployed meanwhile. Close this, and look again",
      );
    }
    setActed(true);
    return { text: await redriveOnce(run, how) };
  };
  const choice = (
    /** @type {string} */ value,
    /** @type {string} */ label,
    /** @type {string} */ id,
  ) =>
    h(
      "label",
      { class: "choice" },
      h("input", {
        id: `version-${value || "own"}`,
        type: "radio",
        name: "version",
        checked: version === value,
        onChange: () => setVersion(value),
      }),
      h("span", {}, `${label}, `, code(id)),
    );
  const steps = [...new Set([...Object.keys({ ...any?.kept, ...any?.dropped }), from])]
    .filter(Boolean)
    .sort();
  return h(
    Action,
    {
      title: `Redrive this run of ${run.workflow}?`,
      verb: "Redrive the run",
      progress: "Redriving…",
      act,
      isReady: plan !== null,
      onClose,
    },
    h("p", {}, "The run goes on from where it stopped, with the same id and input."),
    latest && latest !== run.version
      ? [
          choice("", "On its own version", run.version),
          choice("latest", "On the latest version", latest),
        ]
      : latest && quiet("Its version, ", code(latest), ", is the latest."),
    steps.length > 0 &&
      menu(
        "from",
        "Also do again",
        [["", "no other step"], ...steps.map((step) => [step, `${step}, and all that follows it`])],
        from,
        setFrom,
      ),
    h(LoadState, { of: { ...previewed, data: plan } }),
    plan &&
      h(
        "div",
        { class: "pair" },
        tally("kept", "Kept", plan.kept, "Nothing is kept."),
        tally("dropped", "Finished, but not kept", plan.dropped, "No finished call is repeated."),
      ),
  );
}

/**
 * @param {string} id
 * @param {string} title
 * @param {Record<string, number>} counts
 * @param {string} none
 */
function tally(id, title, counts, none) {
  const entries = Object.entries(counts);
  const total = entries.reduce((sum, [, number]) => sum + number, 0);
  return h(
    "section",
    { id, class: total && id === "dropped" ? "notice warn" : "notice" },
    h("b", {}, total ? `${title}: ${count(total, "call")}` : none),
    h(
      "ul",
      {},
      entries.map(([step, number]) => h("li", {}, code(step), number > 1 && ` × ${number}`)),
    ),
  );
}
