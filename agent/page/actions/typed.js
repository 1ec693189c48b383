// JSON that the user types. It is sent as typed, since parsing it here would round large numbers.

import { withValue } from "../ui/parts.js";
import { h } from "../vendor/preact.js";

const MOST_REMEMBERED_CHARACTERS = 100_000;

/**
 * Returns what was last sent under this name since the login.
 * @param {string} name
 */
export const recall = (name) => sessionStorage.getItem(`typed ${name}`);

/** @param {string} name @param {string} text */
export function remember(name, text) {
  if (text.length <= MOST_REMEMBERED_CHARACTERS) sessionStorage.setItem(`typed ${name}`, text);
}

/**
 * @param {string} id
 * @param {string} label
 * @param {string} value
 * @param {(text: string) => void} set
 */
export const jsonBox = (id, label, value, set) =>
  h(
    "label",
    {},
    label,
    h("textarea", {
      id,
      rows: 7,
      spellcheck: false,
      autofocus: true,
      value,
      onInput: withValue(set),
    }),
  );
