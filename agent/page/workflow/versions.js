// A workflow's kept versions.

import { Rollback } from "../actions/rollback.js";
import { get, path } from "../api.js";
import { moment } from "../format.js";
import { useLive } from "../live.js";
import { LoadState, useSession } from "../session.js";
import { useDialog } from "../ui/dialog.js";
import { badge, button, code, table } from "../ui/parts.js";
import { h } from "../vendor/preact.js";

const PAUSE_MS = 5000;

/** @param {{workflow: string, active: string}} props */
export function Versions({ workflow, active }) {
  const { mayAct } = useSession();
  const [dialog, open] = useDialog();
  /** @type {Live<{versions: Version[]}>} */
  const live = useLive((signal) => get(path`workflows/${workflow}/versions`, signal), [active], {
    pauseMs: PAUSE_MS,
  });
  const row = (/** @type {Version} */ to) => ({
    key: to.version,
    cells: [
      [code(to.version), " ", to.version === active && badge("active")],
      moment(to.deployed_at),
      to.token_name ?? (to.token_id && code(to.token_id)),
      to.images.map(({ image, digest }) =>
        h("div", { class: "image" }, image, h("small", { class: "quiet" }, digest)),
      ),
      mayAct &&
        to.version !== active &&
        button("Roll back to this", () => open(Rollback, { workflow, from: active, to })),
    ],
  });
  const hasImages = live.data?.versions.some(({ images }) => images.length > 0);
  return h(
    "section",
    { id: "versions" },
    h("h2", {}, "Versions"),
    h(LoadState, { of: live }),
    live.data &&
      table(
        ["Version", "Deployed", "By the token", hasImages ? "Images" : "", ">"],
        live.data.versions.map(row),
      ),
    dialog,
  );
}
