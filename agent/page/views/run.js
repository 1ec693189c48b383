import { Cancel } from "../actions/cancel.js";
import { Redrive } from "../actions/redrive.js";
import { Rerun } from "../actions/rerun.js";
import { Start } from "../actions/start.js";
import { get, getText, path } from "../api.js";
import { moment, stepName, took } from "../format.js";
import { parse, part, write } from "../json.js";
import { useLive } from "../live.js";
import { failure } from "../run/failure.js";
import { canCancel, canRedrive, RunList } from "../run/list.js";
import { LogView } from "../run/logs.js";
import { Outages } from "../run/outages.js";
import { identity, StepDialog } from "../run/step.js";
import { Timeline } from "../run/timeline.js";
import { Input, Output, useInput } from "../run/values.js";
import { Waits } from "../run/waits.js";
import { LoadState, useSession } from "../session.js";
import { useDialog } from "../ui/dialog.js";
import { badge, button, code, facts, heading, link, notice } from "../ui/parts.js";
import { useMemo, useState } from "../vendor/hooks.js";
import { h } from "../vendor/preact.js";

const PAUSE_MS = 500;
const MOST_EDITED_CHARACTERS = 100_000;

/**
 * It goes on reading a run that has ended, since anyone may redrive it.
 * @type {View}
 */
export function Run({ name: id }) {
  const live = useLive((signal) => getText(path`runs/${id}?output=false`, signal), []);
  const text = live.data;
  /** @type {Run | null} */
  const run = useMemo(() => text && JSON.parse(text), [text]);
  const errorData = useMemo(() => part(parse(text ?? "null"), "error", "data"), [text]);
  return [
    !run && h("h1", {}, "Run ", code(id)),
    h(LoadState, { of: live }),
    run && h(Details, { run, errorData }),
  ];
}

/** @param {{run: Run, errorData: Exact}} props */
function Details({ run, errorData }) {
  const { id, error } = run;
  const steps = useSteps(run);
  const input = useInput(id);
  const [opened, setOpened] = useState(/** @type {Step | null} */ (null));
  const all = steps.data?.steps ?? [];
  const place = error?.step && stepName({ step: error.step, items: error.items });
  const culprit =
    error &&
    all
      .filter(
        ({ step, items, status }) => status === "failed" && stepName({ step, items }) === place,
      )
      .at(-1);
  return [
    h(Head, { run, input: input.data?.kept ?? null }),
    run.status === "queued" &&
      notice("It waits for its turn, since its workflow limits how many runs are under way."),
    h(Outages, { run }),
    h(Waits, { run }),
    error &&
      run.status === "failed" &&
      failure(
        error,
        errorData,
        heading(
          h("h2", {}, place ? `Step “${place}” failed` : "The run failed"),
          culprit &&
            button(culprit.kind === "call" ? "See what it was given" : "Open the step", () =>
              setOpened(culprit),
            ),
        ),
      ),
    h(
      "div",
      { class: "pair" },
      h(Input, { live: input }),
      run.status === "succeeded" && h(Output, { id }),
    ),
    h(Timeline, { live: steps, onOpen: setOpened }),
    all.some(({ kind }) => kind === "workflow") && [
      h("h2", {}, "Child runs"),
      h(RunList, { filter: `parent=${id}` }),
    ],
    h(LogView, { run }),
    opened &&
      h(StepDialog, {
        key: identity(opened),
        run,
        opened,
        steps: all,
        onClose: () => setOpened(null),
      }),
  ];
}

/** @param {Run} run @returns {Live<Steps>} */
function useSteps({ id, ended_at, redrives }) {
  // The steps of a cancelled run may still be ending, and a node that is down may come back.
  const isFinal = (/** @type {Steps} */ { steps, missing_nodes }) =>
    ended_at !== null &&
    !missing_nodes.length &&
    !steps.some(({ status }) => status === "queued" || status === "running");
  return useLive((signal) => get(path`runs/${id}/steps`, signal), [ended_at, redrives], {
    pauseMs: PAUSE_MS,
    isFinal,
  });
}

/**
 * Each button keeps its place whatever the run's status, so that none takes a click meant for another.
 * @param {{run: Run, input: import("../ui/value.js").Described | null}} props
 */
function Head({ run, input }) {
  const { mayAct } = useSession();
  const [dialog, open] = useDialog();
  const [cancels, setCancels] = useState(0);
  const onWaiting = (/** @type {boolean} */ isWaiting) =>
    setCancels((number) => number + (isWaiting ? 1 : -1));
  const rerun = () => {
    const text =
      input && !input.blobs.length && !input.isMasked
        ? write(input.value, MOST_EDITED_CHARACTERS)
        : "";
    const canEdit = text && text.length <= MOST_EDITED_CHARACTERS;
    open(Rerun, {
      run,
      onEdit: canEdit ? () => open(Start, { workflow: run.workflow, input: text }) : null,
    });
  };
  return [
    heading(
      h(
        "h1",
        {},
        link("workflows", run.workflow),
        " ",
        badge(cancels && canCancel(run) ? "cancelling" : run.status),
      ),
      mayAct && [
        button("Run again", rerun, { disabled: !input }),
        button("Redrive", () => open(Redrive, { run }), {
          class: "primary",
          disabled: !canRedrive(run),
        }),
        button("Cancel", () => open(Cancel, { run, onWaiting }), { disabled: !canCancel(run) }),
      ],
    ),
    facts({
      Run: code(run.id),
      Version: code(run.version),
      Started: moment(run.created_at),
      Took: took(run),
      Redrives: run.redrives > 0 && `${run.redrives}`,
      Key: run.key && code(run.key),
      Parent: run.parent && code(link("runs", run.parent)),
    }),
    dialog,
  ];
}
