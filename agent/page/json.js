// JSON as it was written. `JSON.parse` would round large numbers, turn 1.0 into 1, and move keys
// that are numbers to the front.

const SPACE = /[\s,:]*/y;
const WORD = /[^\s,\]}]+/y;

/**
 * The text must be valid JSON.
 * @param {string} text @returns {Exact}
 */
export function parse(text) {
  let at = 0;
  const take = (/** @type {RegExp} */ pattern) => {
    pattern.lastIndex = at;
    const found = pattern.exec(text);
    if (!found) throw new SyntaxError("the answer is not JSON");
    at = pattern.lastIndex;
    return found[0];
  };
  const string = () => {
    const start = at;
    for (at += 1; at < text.length && text[at] !== '"'; at += 1) if (text[at] === "\\") at += 1;
    return text.slice(start, (at += 1));
  };
  const closes = (/** @type {string} */ bracket) => {
    take(SPACE);
    return text[at] === bracket && (at += 1);
  };
  /** @returns {Exact} */
  const value = () => {
    take(SPACE);
    if (text[at] === '"') return string();
    if (text[at] !== "[" && text[at] !== "{") return take(WORD);
    if (text[at++] === "[") {
      const items = [];
      while (!closes("]")) items.push(value());
      return items;
    }
    const entries = new Map();
    while (!closes("}")) entries.set(JSON.parse(string()), value());
    return entries;
  };
  return value();
}

/**
 * Writes it with indents. It stops soon after `most` characters.
 * @param {Exact} value
 */
export function write(value, most = Infinity) {
  let text = "";
  /** @param {Exact} value @param {string} indent */
  const add = (value, indent) => {
    if (typeof value === "string") return void (text += value);
    const isMap = value instanceof Map;
    let isEmpty = true;
    text += isMap ? "{" : "[";
    for (const [key, item] of value.entries()) {
      if (text.length > most) return;
      text += `${isEmpty ? "" : ","}\n${indent}  ${isMap ? `${JSON.stringify(key)}: ` : ""}`;
      add(item, `${indent}  `);
      isEmpty = false;
    }
    text += (isEmpty ? "" : `\n${indent}`) + (isMap ? "}" : "]");
  };
  add(value, "");
  return text;
}

/**
 * Returns the part of a value that these keys and indexes lead to, or JSON's null.
 * @param {Exact} value @param {(string | number)[]} keys @returns {Exact}
 */
export function part(value, ...keys) {
  /** @type {Exact | undefined} */
  let found = value;
  for (const key of keys) {
    found =
      found instanceof Map
        ? found.get(`${key}`)
        : Array.isArray(found)
          ? found[Number(key)]
          : undefined;
  }
  return found ?? "null";
}

/**
 * Returns it as `JSON.parse` would have.
 * @param {Exact} value @returns {any}
 */
export const plain = (value) => JSON.parse(write(value));

/**
 * Returns the keys in a JSON Pointer.
 * @param {string} pointer
 */
export const keysOf = (pointer) =>
  pointer
    .split("/")
    .slice(1)
    .map((key) => key.replaceAll("~1", "/").replaceAll("~0", "~"));
