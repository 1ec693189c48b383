import { get, path, post, statusOf } from "../api.js";
import { moment } from "../format.js";
import { code } from "../ui/parts.js";
import { h } from "../vendor/preact.js";
import { Action } from "./action.js";

/** @param {{workflow: string, from: string, to: Version, onClose: () => void}} props */
export function Rollback({ workflow, from, to, onClose }) {
  const act = async () => {
    try {
      await post(path`workflows/${workflow}/rollback?from=${from}&to=${to.version}`);
    } catch (error) {
      // An earlier try, whose answer was lost, may have done it.
      const now = statusOf(error) === 409 && (await get(path`workflows/${workflow}/plan`));
      if (!now || now.version !== to.version) throw error;
    }
    return { text: `Version ${to.version} of ${workflow} is active.` };
  };
  return h(
    Action,
    {
      title: `Roll ${workflow} back?`,
      verb: "Roll back",
      progress: "Starting that version…",
      act,
      isDangerous: true,
      onClose,
    },
    h(
      "p",
      {},
      "New runs will use ",
      code(to.version),
      `, which was deployed on ${moment(to.deployed_at)}, in place of `,
      code(from),
      ".",
    ),
    h(
      "p",
      {},
      "The versions that were deployed after it are dropped from the list. Runs under way keep their version.",
    ),
  );
}
