import { path } from "../api.js";
import { stepName } from "../format.js";
import { code } from "../ui/parts.js";
import { useMemo, useState } from "../vendor/hooks.js";
import { h } from "../vendor/preact.js";
import { Action } from "./action.js";
import { earlierTry, postOnce } from "./once.js";
import { jsonBox, recall, remember } from "./typed.js";

/** @param {{run: RunSummary, wait: Waiting, onClose: () => void}} props */
export function Signal({ run, wait, onClose }) {
  const url = path`runs/${run.id}/signals/${wait.signal}`;
  const name = `${run.workflow} ${wait.step}`;
  const [text, setText] = useState(recall(name) ?? "{}");
  const warning = useMemo(() => earlierTry(url), []);
  const act = async () => {
    remember(name, text);
    await postOnce(url, { body: text });
    return { text: `Sent “${wait.signal}” to run ${run.id}.` };
  };
  return h(
    Action,
    { title: `Send “${wait.signal}”`, verb: "Send", progress: "Sending…", act, onClose },
    warning,
    h("p", {}, "The payload becomes the value of the step ", code(stepName(wait)), "."),
    jsonBox("payload", "Payload, as JSON", text, setText),
  );
}
