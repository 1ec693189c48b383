// Building elements. Strings only ever become text nodes and attribute values.

/** @typedef {Node | string | null | undefined | false} Child */
/** @typedef {Record<string, string | number | boolean | null | ((event: any) => void)>} Attributes */

/**
 * `onNAME` is a listener, and `--NAME` a property for the style sheet.
 * @template {HTMLElement | SVGElement} E
 * @param {E} element @param {Attributes} attributes @param {(Child | Child[])[]} children
 */
function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === null || value === false) continue;
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, `${value}`);
    else element.setAttribute(name, value === true ? "" : `${value}`);
  }
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} T
 * @param {T} tag @param {Attributes} attributes @param {(Child | Child[])[]} children
 */
export function h(tag, attributes = {}, ...children) {
  return build(document.createElement(tag), attributes, children);
}

/** @param {string} tag @param {Attributes} attributes @param {(Child | Child[])[]} children */
export function svg(tag, attributes = {}, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * Replaces the children. The focus goes to the new element with the same `data-key` or link.
 * @param {HTMLElement} parent @param {(Child | Child[])[]} children
 */
export function fill(parent, ...children) {
  const key = (/** @type {Element} */ it) => it.getAttribute("data-key") ?? it.getAttribute("href");
  const active = document.activeElement;
  const focused = active && parent.contains(active) && key(active);
  parent.replaceChildren();
  build(parent, {}, children);
  if (!focused) return;
  const heir = [...parent.querySelectorAll("[data-key], a")].find((it) => key(it) === focused);
  /** @type {HTMLElement | undefined} */ (heir)?.focus({ preventScroll: true });
}

/** @param {string} label @param {() => void} onclick @param {Attributes} more */
export function button(label, onclick, more = {}) {
  return h("button", { type: "button", "data-key": label, onclick, ...more }, label);
}

/** @param {string} section @param {string} name */
export function link(section, name, label = name) {
  return h("a", { href: `#/${section}/${encodeURIComponent(name)}` }, label);
}

/** @param {string} status */
export function badge(status) {
  return h("span", { class: "badge", "data-status": status }, status);
}

/**
 * A heading that starts with `>` is of numbers.
 * @param {string[]} headings @param {(Child | Child[])[][]} rows
 */
export function table(headings, rows) {
  const kind = (/** @type {number} */ column) => (headings[column][0] === ">" ? "number" : null);
  const head = headings.map((text, at) => h("th", { class: kind(at) }, text.replace(">", "")));
  const body = rows.map((row) =>
    h(
      "tr",
      {},
      row.map((it, at) => h("td", { class: kind(at) }, it)),
    ),
  );
  return h(
    "div",
    { class: "card" },
    h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)),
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
    known.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))),
  );
}

/** @param {string} text */
export const notice = (text) => h("p", { class: "notice" }, text);

/** @param {string[]} nodes */
export function unanswered(nodes) {
  return nodes.length > 0 && notice(`No answer from ${nodes.join(", ")}: this may be incomplete.`);
}

/** @param {Dropped[]} reasons */
export const droppedNotices = (reasons) => reasons.map((why) => notice(`Warning: ${why.message}.`));

/**
 * @param {string} label @param {string[]} choices The first stands for no choice.
 * @param {string | null} chosen @param {(choice: string) => void} choose
 */
export function menu(label, choices, chosen, choose) {
  const option = (/** @type {string} */ text, /** @type {number} */ at) =>
    h("option", { value: at ? text : "", selected: text === chosen }, text);
  const onchange = (/** @type {any} */ event) => choose(event.target.value);
  return h("label", {}, label, h("select", { "data-key": label, onchange }, choices.map(option)));
}

/**
 * Opens a modal dialog. Its signal ends when it closes.
 * @param {string} title @param {(closed: AbortSignal) => (Child | Child[])[]} contents
 */
export function dialog(title, contents) {
  const life = new AbortController();
  const opener = document.activeElement?.getAttribute("data-key");
  const onclose = () => {
    life.abort();
    box.remove();
    // A live view has replaced the element that opened it.
    if (opener)
      /** @type {HTMLElement?} */ (
        document.querySelector(`[data-key="${CSS.escape(opener)}"]`)
      )?.focus();
  };
  const head = h(
    "div",
    { class: "heading" },
    h("h2", {}, title),
    button("Close", () => box.close()),
  );
  /** @type {HTMLDialogElement} */
  const box = h("dialog", { "aria-label": title, onclose }, head, ...contents(life.signal));
  document.body.append(box);
  box.showModal();
}
