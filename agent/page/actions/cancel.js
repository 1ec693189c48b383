import { path, post } from "../api.js";
import { code } from "../ui/parts.js";
import { useState } from "../vendor/hooks.js";
import { h } from "../vendor/preact.js";
import { Action } from "./action.js";

/**
 * The answer comes when the run has ended. `onWaiting` hears when that wait begins and ends.
 * @param {{run: RunSummary, onWaiting: (isWaiting: boolean) => void, onClose: () => void}} props
 */
export function Cancel({ run, onWaiting, onClose }) {
  const [isForced, setForced] = useState(false);
  const act = async () => {
    onWaiting(true);
    await post(path`runs/${run.id}/cancel?force=${`${isForced}`}`).finally(() => onWaiting(false));
    return { text: `Cancelled run ${run.id}.` };
  };
  const progress = "Waiting for the run to stop. You can close this.";
  return h(
    Action,
    {
      title: `Cancel this run of ${run.workflow}?`,
      verb: "Cancel the run",
      progress,
      act,
      isDangerous: true,
      onClose,
    },
    h("p", {}, "Its steps are stopped, and then its ", code("finally"), " blocks run."),
    h(
      "label",
      { class: "choice" },
      h("input", {
        id: "force",
        type: "checkbox",
        checked: isForced,
        onChange: () => setForced(!isForced),
      }),
      h("span", {}, "Skip the ", code("finally"), " blocks"),
    ),
  );
}
