// The frame around every view. The address's fragment, such as `#/runs/ID`, chooses the view.

import { token } from "./api.js";
import { useEvent } from "./live.js";
import { Session } from "./session.js";
import { Announcements } from "./ui/announcements.js";
import { button } from "./ui/parts.js";
import { guardPointer } from "./ui/pointer.js";
import { ThemeButton } from "./ui/theme.js";
import { useEffect, useState } from "./vendor/hooks.js";
import { h, render } from "./vendor/preact.js";
import { Login } from "./views/login.js";
import { Nodes } from "./views/nodes.js";
import { Run } from "./views/run.js";
import { Runs } from "./views/runs.js";
import { Schedules } from "./views/schedules.js";
import { Workflow } from "./views/workflow.js";
import { Workflows } from "./views/workflows.js";

/** @type {Map<string, {title: string, all: View, one?: View}>} */
const SECTIONS = new Map([
  ["workflows", { title: "Workflows", all: Workflows, one: Workflow }],
  ["runs", { title: "Runs", all: Runs, one: Run }],
  ["schedules", { title: "Schedules", all: Schedules }],
  ["nodes", { title: "Nodes", all: Nodes }],
]);

/** Reads the fragment. A token in it logs in, and is taken out of the address. */
function readPlace() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given) {
    token.set(given);
    history.replaceState(null, "", "#/workflows");
  }
  const [place, query] = location.hash.split("?");
  const [, wanted, name = ""] = place.split("/");
  const section = SECTIONS.has(wanted) ? wanted : "workflows";
  return { section, name, query: new URLSearchParams(query), secret: token.get() };
}

function App() {
  const [{ section, name, query, secret }, setPlace] = useState(readPlace);
  const [wasRefused, setRefused] = useState(false);
  const look = () => setPlace(readPlace());
  const leave = (/** @type {boolean} */ isRefused) => {
    token.forget();
    setRefused(isRefused);
    look();
  };
  useEvent("hashchange", look);
  useEvent("refused", () => leave(true));
  useEffect(() => {
    document.title = `${secret ? name || SECTIONS.get(section)?.title : "Log in"} · Levada`;
    if (secret) document.querySelector("main")?.focus({ preventScroll: true });
    scrollTo(0, 0);
  }, [section, name, secret]);

  const tabs = [...SECTIONS].map(([id, { title }]) =>
    h("a", { href: `#/${id}`, "aria-current": id === section ? "page" : "false" }, title),
  );
  const views = SECTIONS.get(section);
  const view = (name && views?.one) || views?.all || Workflows;
  return [
    h(
      "header",
      {},
      h(
        "a",
        { class: "brand", href: "#/workflows" },
        h("img", { src: "/page/icon.svg", alt: "" }),
        "Levada",
      ),
      secret && h("nav", { "aria-label": "Sections" }, tabs),
      h(
        "div",
        { class: "controls" },
        h(ThemeButton, {}),
        secret && button("Log out", () => leave(false)),
      ),
    ),
    secret
      ? h(
          Session,
          { key: secret },
          h(view, { key: `${section}/${name}`, name, query }),
          h(Announcements, {}),
        )
      : h("main", {}, h(Login, { wasRefused, onEnter: look })),
  ];
}

guardPointer();
render(h(App, {}), /** @type {Element} */ (document.getElementById("app")));
