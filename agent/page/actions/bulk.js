// Cancelling or redriving the runs that were ticked in a list. Each gets a request of its own, so
// no run is touched that the user has not seen.

import { explain, path, post } from "../api.js";
import { count } from "../format.js";
import { code, link } from "../ui/parts.js";
import { useState } from "../vendor/hooks.js";
import { h } from "../vendor/preact.js";
import { Action } from "./action.js";
import { redriveOnce } from "./redrive.js";

/** A browser opens six connections to a server, and the views need some of them. */
const REQUESTS_AT_ONCE = 3;

/** @param {{verb: "Cancel" | "Redrive", runs: RunSummary[], onDone: () => void, onClose: () => void}} props */
export function Bulk({ verb, runs, onDone, onClose }) {
  const isCancel = verb === "Cancel";
  const [takesLatest, setTakesLatest] = useState(false);
  // By run, the problem that it had, or null once it is done.
  const [outcomes, setOutcomes] = useState(/** @type {Map<string, string | null>} */ (new Map()));
  const actOn = (/** @type {RunSummary} */ run) =>
    isCancel
      ? post(path`runs/${run.id}/cancel`)
      : redriveOnce(run, { version: takesLatest ? "latest" : "" });

  const act = async () => {
    const left = runs.filter(({ id }) => outcomes.get(id) !== null);
    let failures = 0;
    const work = async () => {
      for (let run; (run = left.shift());) {
        const [id, problem] = [run.id, await actOn(run).then(() => null, explain)];
        if (problem) failures += 1;
        setOutcomes((known) => new Map(known).set(id, problem));
      }
    };
    await Promise.all(Array.from({ length: REQUESTS_AT_ONCE }, work));
    if (failures)
      throw new Error(`it failed for ${count(failures, "run")}. Press again to try only those`);
    onDone();
    return { text: `${isCancel ? "Cancelled" : "Redrove"} ${count(runs.length, "run")}.` };
  };
  const item = (/** @type {RunSummary} */ { id, workflow }) =>
    h(
      "li",
      { key: id },
      code(link("runs", id)),
      ` of ${workflow} `,
      outcomes.has(id) &&
        h("span", { class: outcomes.get(id) ? "bad" : "good" }, outcomes.get(id) ?? "Done."),
    );
  const title = `${verb} ${count(runs.length, "run")}?`;
  return h(
    Action,
    { title, verb: `${verb} them`, progress: "Working…", act, isDangerous: isCancel, onClose },
    h("ul", { class: "list" }, runs.map(item)),
    !isCancel &&
      h(
        "label",
        { class: "choice" },
        h("input", {
          id: "latest",
          type: "checkbox",
          checked: takesLatest,
          onChange: () => setTakesLatest(!takesLatest),
        }),
        "On the latest version of each workflow",
      ),
  );
}
