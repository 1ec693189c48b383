import { get, path } from "../api.js";
import { useLoaded } from "../live.js";
import { RunList } from "../run/list.js";
import { code, heading, link, menu, quiet, withValue } from "../ui/parts.js";
import { useState } from "../vendor/hooks.js";
import { h } from "../vendor/preact.js";

const ANY = ["", "any"];
const STATUSES = [ANY, ["queued"], ["running"], ["succeeded"], ["failed"], ["cancelled"]];
const AGES = [
  ["", "any time"],
  ["1h", "in the last hour"],
  ["12h", "in the last 12 hours"],
  ["1d", "in the last day"],
  ["7d", "in the last week"],
];
const BETWEEN = "between";
const RUN_ID = /^[\da-f]+-[\da-f]{10,}(-[\da-f]+){1,2}$/;

/**
 * The filters are in the address, so that a list can be linked to.
 * @type {View}
 */
export function Runs({ query }) {
  const given = (/** @type {string} */ name) => query.get(name) ?? "";
  const narrow = (/** @type {Record<string, string>} */ changes) => {
    const next = new URLSearchParams(query);
    next.delete("cursor");
    for (const [name, value] of Object.entries(changes))
      value ? next.set(name, value) : next.delete(name);
    location.replace(`#/runs?${next}`);
  };
  /** @type {Live<{workflows: Deployed[]}>} */
  const deployed = useLoaded((signal) => get(path`workflows`, signal), []);
  const names = new Set([
    ...(deployed.data?.workflows.map(({ name }) => name) ?? []),
    given("workflow"),
  ]);
  names.delete("");

  const [wantsRange, setWantsRange] = useState(false);
  const isRange =
    wantsRange || Boolean(given("until")) || !Number.isNaN(Date.parse(given("since")));
  // An address may name an age that the menu lacks.
  const ages =
    isRange || AGES.some(([age]) => age === given("since"))
      ? AGES
      : [...AGES, [given("since"), `in the last ${given("since")}`]];
  const chooseAge = (/** @type {string} */ age) => {
    setWantsRange(age === BETWEEN);
    narrow({ since: age === BETWEEN ? "" : age, until: "" });
  };
  const bound = (/** @type {string} */ name, /** @type {string} */ label) =>
    h(
      "label",
      {},
      label,
      h("input", {
        id: name,
        type: "datetime-local",
        defaultValue: localTime(given(name)),
        onChange: withValue((time) => narrow({ [name]: time && new Date(time).toISOString() })),
      }),
    );
  const find = (/** @type {string} */ text) =>
    RUN_ID.test(text) ? (location.hash = `#/runs/${text}`) : narrow({ key: text });

  return [
    heading(
      h("h1", {}, "Runs"),
      menu(
        "workflow",
        "Workflow",
        [ANY, ...[...names].map((name) => [name])],
        given("workflow"),
        (workflow) => narrow({ workflow }),
      ),
      menu("status", "Status", STATUSES, given("status"), (status) => narrow({ status })),
      menu(
        "age",
        "Started",
        [...ages, [BETWEEN, "between…"]],
        isRange ? BETWEEN : given("since"),
        chooseAge,
      ),
      isRange && [bound("since", "From"), bound("until", "To")],
      h("input", {
        key: given("key"),
        id: "key",
        type: "search",
        placeholder: "A run's id or key",
        "aria-label": "A run's id or key",
        defaultValue: given("key"),
        onChange: withValue((text) => find(text.trim())),
      }),
    ),
    given("parent") &&
      quiet("These are the children of ", code(link("runs", given("parent"))), "."),
    given("cursor") &&
      quiet(
        "These are older runs. ",
        h(
          "a",
          {
            href: "#/runs",
            onClick: (/** @type {Event} */ event) => (event.preventDefault(), narrow({})),
          },
          "Back to the newest",
        ),
      ),
    h(RunList, { key: `${query}`, filter: `${query}`, hasTicks: true }),
  ];
}

/**
 * Writes a time as a `datetime-local` field takes it.
 * @param {string} time
 */
function localTime(time) {
  const date = new Date(time);
  if (Number.isNaN(date.getTime())) return "";
  return new Date(date.getTime() - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
}
