import { get, path, watch } from "../api.js";
import { button, fill, h, link, notice, table } from "../dom.js";
import { moment } from "../format.js";
import { askToStart } from "./start.js";

/** @type {View} */
export function workflows(main, signal) {
  const list = h("div");
  main.append(h("h1", {}, "Workflows"), list);
  const row = (
    /** @type {{name: string, version: string, deployed_at: string}} */ {
      name,
      version,
      deployed_at,
    },
  ) => [
    link("workflows", name),
    h("code", {}, version),
    moment(deployed_at),
    button("Start a run", () => askToStart(name), { "data-key": `start ${name}` }),
  ];
  watch(
    signal,
    () => get(path`workflows`, signal),
    ({ workflows }) => {
      const none = notice("None is deployed yet. Deploy one with: levada deploy FOLDER");
      fill(
        list,
        workflows.length
          ? table(["Workflow", "Version", "Deployed", ">"], workflows.map(row))
          : none,
      );
    },
  );
}
