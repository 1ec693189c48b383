import { path } from "../api.js";
import { button } from "../ui/parts.js";
import { useMemo } from "../vendor/hooks.js";
import { h } from "../vendor/preact.js";
import { Action } from "./action.js";
import { earlierTry, postOnce } from "./once.js";

/**
 * Starts a new run with the same input. `onEdit` is null if that cannot be edited as JSON.
 * @param {{run: RunSummary, onEdit: (() => void) | null, onClose: () => void}} props
 */
export function Rerun({ run, onEdit, onClose }) {
  const url = path`runs/${run.id}/rerun`;
  const warning = useMemo(() => earlierTry(url), []);
  const act = async () => {
    const { id } = await postOnce(url);
    return { text: `Started run ${id}.`, run: id };
  };
  const aside = onEdit && button("Edit the input first", onEdit);
  return h(
    Action,
    {
      title: `Run ${run.workflow} again?`,
      verb: "Start a new run",
      progress: "Starting…",
      act,
      aside,
      onClose,
    },
    warning,
    h(
      "p",
      {},
      "This starts a new run of the active version, with the same input. It does every step again.",
    ),
  );
}
