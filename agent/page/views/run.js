import { get, path, report, send, watch } from "../api.js";
import { badge, button, facts, fill, h, link } from "../dom.js";
import { attemptName, errorText, moment, took } from "../format.js";
import { logView } from "../run/logs.js";
import { outputView } from "../run/output.js";
import { Timeline } from "../run/timeline.js";
import { runTable } from "./runs.js";

/** @type {View} */
export function run(main, signal, id) {
  const [head, failure, children, output] = [h("div"), h("div"), h("div"), h("div")];
  const timeline = new Timeline(id);
  const rest = h(
    "div",
    { hidden: true },
    timeline.element,
    children,
    output,
    h("h2", {}, "Logs"),
    logView(signal, id),
  );
  main.append(head, failure, rest);

  const load = async () => {
    // The run first: if it has ended, the steps that are read after it are all there.
    /** @type {Run} */
    const run = await get(path`runs/${id}?output=false`, signal);
    /** @type {Steps} */
    const steps = await get(path`runs/${id}/steps`, signal);
    const hasChildren = steps.steps.some((step) => step.kind === "workflow");
    return { run, steps, childRuns: hasChildren && (await get(path`runs?parent=${id}`, signal)) };
  };
  watch(
    signal,
    load,
    ({ run, steps, childRuns }) => {
      rest.hidden = false;
      fill(head, heading(run));
      fill(failure, run.error && run.status === "failed" && errorCard(run.error));
      timeline.show(steps);
      const all =
        childRuns?.next && h("p", {}, h("a", { href: `#/runs?parent=${id}` }, "All child runs"));
      fill(children, childRuns && [h("h2", {}, "Child runs"), runTable(childRuns.runs), all]);
      if (run.status === "succeeded" && !output.firstChild)
        fill(output, h("h2", {}, "Output"), outputView(signal, id));
      // Cancelled steps may still be ending.
      return (
        run.ended_at !== null &&
        !steps.steps.some((step) => ["queued", "running"].includes(step.status))
      );
    },
    500,
  );
}

/** @param {Run} run */
function heading(run) {
  // Routing again shows the run afresh.
  const act = (/** @type {string} */ url) => () =>
    send(url, { method: "POST" }).then(() => dispatchEvent(new Event("hashchange")), report);
  const action =
    (!run.ended_at && button("Cancel", act(path`runs/${run.id}/cancel`))) ||
    (run.status !== "succeeded" &&
      button("Redrive", act(path`runs/${run.id}/redrive`), { class: "primary" }));
  return [
    h(
      "div",
      { class: "heading" },
      h("h1", {}, link("workflows", run.workflow), " ", badge(run.status)),
      action,
    ),
    facts({
      Run: h("code", {}, run.id),
      Version: h("code", {}, run.version),
      Started: moment(run.created_at),
      Took: took(run),
      Key: run.key,
      Parent: run.parent && h("code", {}, link("runs", run.parent)),
    }),
  ];
}

/** @param {NonNullable<Run["error"]>} error */
function errorCard(error) {
  const place =
    error.step &&
    attemptName({ step: error.step, items: error.items, turns: [], attempt: 1, redrive: 0 });
  return h(
    "section",
    { class: "card error" },
    h("h2", {}, place ? `Step “${place}” failed` : "The run failed"),
    h("pre", { class: "bad" }, errorText(error)),
    error.data !== null && h("pre", {}, JSON.stringify(error.data, null, 2)),
    error.trace &&
      h(
        "details",
        { open: true },
        h("summary", { "data-key": "trace" }, "Trace"),
        h("pre", {}, error.trace),
      ),
  );
}
