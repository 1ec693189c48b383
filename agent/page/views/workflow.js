import { get, path, watch } from "../api.js";
import { button, facts, fill, h, notice } from "../dom.js";
import { duration } from "../format.js";
import { Picture } from "../graph/draw.js";
import { runList } from "./runs.js";
import { askToStart } from "./start.js";

const GRAPH_PAUSE_MS = 5000;

/** @type {View} */
export function workflow(main, signal, name) {
  const [about, picture] = [h("div"), new Picture()];
  const start = button("Start a run", () => askToStart(name), { class: "primary" });
  main.append(
    h("div", { class: "heading" }, h("h1", {}, name), start),
    about,
    picture.element,
    h("h2", {}, "Latest runs"),
    runList(signal, new URLSearchParams({ workflow: name, limit: "10" })),
  );
  const load = () =>
    Promise.all(
      [path`workflows/${name}/graph`, path`workflows/${name}/plan`].map((url) => get(url, signal)),
    );
  watch(
    signal,
    load,
    ([graph, plan]) => {
      const known = facts({
        Version: h("code", {}, plan.version),
        Plan: `${plan.strategy}, revision ${plan.revision}`,
        Because: plan.reason,
        "Expected time": plan.estimated_seconds && duration(plan.estimated_seconds),
      });
      fill(about, known, plan.warnings.map(notice));
      picture.show(graph);
    },
    GRAPH_PAUSE_MS,
  );
}
