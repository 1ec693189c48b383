// The small pieces that views are made of. Strings only ever become text and attribute values.

import { hue } from "../format.js";
import { h } from "../vendor/preact.js";

/** @param {string} label @param {() => void} onClick @param {Record<string, unknown>} more */
export const button = (label, onClick, more = {}) =>
  h("button", { type: "button", onClick, ...more }, label);

/** @param {string} section @param {string} name */
export const link = (section, name) =>
  h("a", { href: `#/${section}/${encodeURIComponent(name)}` }, name);

/** @param {Child[]} children */
export const code = (...children) => h("code", {}, ...children);

/** @param {Child[]} children */
export const quiet = (...children) => h("p", { class: "quiet" }, ...children);

/** @param {string} status */
export const badge = (status) => h("span", { class: "badge", "data-status": status }, status);

/**
 * A node's name, with its colour.
 * @param {string} node
 */
export const nodeName = (node) =>
  h("span", { class: "node-name", style: { "--hue": hue(node) } }, node);

/**
 * A title, with controls at its other end.
 * @param {Child} title @param {Child[]} controls
 */
export const heading = (title, ...controls) =>
  h("div", { class: "heading" }, title, h("div", { class: "controls" }, ...controls));

/** @param {Child} text @param {"" | "warn" | "bad"} tone */
export const notice = (text, tone = "") => h("p", { class: `notice ${tone}` }, text);

/** @param {string[]} nodes */
export const unanswered = (nodes) =>
  nodes.length > 0 &&
  notice(`No answer from ${nodes.join(", ")}, so this may be incomplete.`, "warn");

/** @param {Dropped[]} reasons */
export const droppedNotices = (reasons) =>
  reasons.map((why) => notice(`Warning: ${why.message}.`, "warn"));

/**
 * A heading that starts with `>` is of numbers or buttons. A row keeps its elements for as long as
 * its key stays.
 * @param {string[]} headings @param {{key: string, cells: Child[]}[]} rows @param {string} name Its class.
 */
export function table(headings, rows, name = "") {
  const labels = headings.map((text) => text.replace(">", ""));
  const kinds = headings.map((text) => (text[0] === ">" ? "number" : null));
  const cell = (/** @type {Child} */ child, /** @type {number} */ at) =>
    h("td", { class: kinds[at], "data-label": labels[at] }, child);
  return h(
    "div",
    { class: `card ${name}` },
    h(
      "table",
      {},
      h(
        "thead",
        {},
        h(
          "tr",
          {},
          labels.map((label, at) => h("th", { class: kinds[at] }, label)),
        ),
      ),
      h(
        "tbody",
        {},
        rows.map(({ key, cells }) => h("tr", { key }, cells.map(cell))),
      ),
    ),
  );
}

/**
 * Leaves out those with no value.
 * @param {Record<string, Child>} values
 */
export function facts(values) {
  const known = Object.entries(values).filter(([, value]) => value);
  return h(
    "dl",
    {},
    known.map(([key, value]) => h("div", { key }, h("dt", {}, key), h("dd", {}, value))),
  );
}

/**
 * Makes a listener that passes on a field's value.
 * @param {(value: string) => void} set
 */
export const withValue = (set) => (/** @type {any} */ event) => set(event.target.value);

/**
 * @param {string} id @param {string} label @param {string[][]} choices Each is a value and, if it differs, its text.
 * @param {string} value @param {(value: string) => void} choose
 */
export function menu(id, label, choices, value, choose) {
  const options = choices.map(([value, text = value]) => h("option", { key: value, value }, text));
  return h("label", {}, label, h("select", { id, value, onChange: withValue(choose) }, options));
}

/**
 * @param {string} id
 * @param {string} placeholder
 * @param {string} value
 * @param {(value: string) => void} set
 */
export const searchBox = (id, placeholder, value, set) =>
  h("input", {
    id,
    type: "search",
    placeholder,
    "aria-label": placeholder,
    value,
    onInput: withValue(set),
  });
