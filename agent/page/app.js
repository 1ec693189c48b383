// Chooses the view by the address's fragment, such as `#/runs/ID`.

import { report, token } from "./api.js";
import { login } from "./views/login.js";
import { nodes } from "./views/nodes.js";
import { run } from "./views/run.js";
import { runs } from "./views/runs.js";
import { workflow } from "./views/workflow.js";
import { workflows } from "./views/workflows.js";

/**
 * For each section, the view of all and that of one.
 * @type {Map<string, View[]>}
 */
const SECTIONS = new Map([
  ["workflows", [workflows, workflow]],
  ["runs", [runs, run]],
  ["nodes", [nodes, nodes]],
]);

const element = (/** @type {string} */ selector) =>
  /** @type {HTMLElement} */ (document.querySelector(selector));
let life = new AbortController();

function route() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given) {
    token.set(given);
    history.replaceState(null, "", "#/workflows");
  }
  life.abort();
  life = new AbortController();
  report(null);
  document.querySelector("dialog")?.close();

  const [place, query] = location.hash.split("?");
  const [, wanted, name = ""] = place.split("/");
  const section = SECTIONS.has(wanted) ? wanted : "workflows";
  for (const tab of document.querySelectorAll("nav a")) {
    tab.setAttribute(
      "aria-current",
      tab.getAttribute("href") === `#/${section}` ? "page" : "false",
    );
  }
  document.title = `${name || section} · Levada`;
  element("nav").hidden = element("#leave").hidden = !token.get();
  const main = element("main");
  main.replaceChildren();
  main.focus({ preventScroll: true });
  if (!token.get()) return login(main, route);
  SECTIONS.get(section)?.[name ? 1 : 0](main, life.signal, name, new URLSearchParams(query));
}

/** @param {string} theme */
function paint(theme) {
  document.documentElement.dataset.theme = theme;
  element("#theme").textContent = theme === "dark" ? "Light" : "Dark";
}

const darkness = matchMedia("(prefers-color-scheme: dark)");
const repaint = () => paint(localStorage.getItem("theme") ?? (darkness.matches ? "dark" : "light"));
darkness.addEventListener("change", repaint);
element("#theme").addEventListener("click", () => {
  localStorage.setItem(
    "theme",
    document.documentElement.dataset.theme === "dark" ? "light" : "dark",
  );
  repaint();
});
element("#leave").addEventListener("click", () => {
  token.forget();
  route();
});
addEventListener("hashchange", route);
addEventListener("refused", route);
repaint();
route();
