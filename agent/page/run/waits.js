// The signals that a run waits for.

import { Signal } from "../actions/signal.js";
import { moment, stepName } from "../format.js";
import { useSession } from "../session.js";
import { useDialog } from "../ui/dialog.js";
import { button, code, heading } from "../ui/parts.js";
import { useState } from "../vendor/hooks.js";
import { h } from "../vendor/preact.js";

const SHOWN_AT_FIRST = 5;

/** @param {{run: Run}} props */
export function Waits({ run }) {
  const { mayAct } = useSession();
  const [dialog, open] = useDialog();
  const [showsAll, setShowsAll] = useState(false);
  const waits = run.waiting_for ?? [];
  const shown = showsAll ? waits : waits.slice(0, SHOWN_AT_FIRST);
  const card = (/** @type {Waiting} */ wait) =>
    h(
      "section",
      { key: stepName(wait), class: "card waiting" },
      heading(
        h(
          "p",
          {},
          "Waiting for ",
          h("b", {}, wait.signal),
          wait.until && ` until ${moment(wait.until)}`,
          ", in the step ",
          code(stepName(wait)),
        ),
        mayAct &&
          button("Send the signal", () => open(Signal, { run, wait }), { class: "primary" }),
      ),
    );
  return [
    shown.map(card),
    shown.length < waits.length &&
      h(
        "p",
        {},
        button(`Show all ${waits.length} waits`, () => setShowsAll(true)),
      ),
    dialog,
  ];
}
