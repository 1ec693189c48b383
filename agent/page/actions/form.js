// A form for a run's input, with a field for each property in the workflow's `input_schema`.
// It checks only what it must to write JSON. The agent checks the rest, and names the place.

import { keysOf, parse, write } from "../json.js";
import { withValue } from "../ui/parts.js";
import { h } from "../vendor/preact.js";

/** How many `$ref`s in a row are followed. */
const MOST_REFERENCES = 16;
const NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$/;

/**
 * A field holds a string as it is, and any other value as JSON. An empty field is left out.
 * @typedef {object} Field
 * @property {string} name
 * @property {Schema} schema
 * @property {"text" | "number" | "choice" | "json" | "file" | "files"} kind
 * @property {string[]} choices
 * @property {boolean} isRequired
 * @property {boolean} isFile
 */

/** @param {Schema} root @returns {Field[]} */
export function fieldsOf(root) {
  const resolve = (/** @type {Schema | undefined} */ given) => {
    let schema = { ...given };
    for (let left = MOST_REFERENCES; left > 0 && schema.$ref?.startsWith("#"); left -= 1) {
      const { $ref, ...own } = schema;
      schema = {
        ...keysOf($ref).reduce((part, key) => part?.[key], /** @type {any} */ (root)),
        ...own,
      };
    }
    return schema;
  };
  /** @param {Schema} schema @returns {Field["kind"]} */
  const kindOf = (schema) => {
    if (schema.format === "binary") return "file";
    const item = resolve(schema.items);
    if ([item, resolve(item.properties?.data)].some(({ format }) => format === "binary"))
      return "files";
    if (schema.enum || schema.type === "boolean") return "choice";
    if (schema.type === "integer" || schema.type === "number") return "number";
    return schema.type === "string" ? "text" : "json";
  };
  const { properties = {}, required = [] } = resolve(root);
  return Object.entries(properties).map(([name, given]) => {
    const schema = resolve(given);
    const kind = kindOf(schema);
    const choices = (schema.enum ?? [true, false]).map((choice) => JSON.stringify(choice));
    return {
      name,
      schema,
      kind,
      choices,
      isRequired: required.includes(name),
      isFile: kind.startsWith("file"),
    };
  });
}

/**
 * Returns true if the form can hold this JSON and lose nothing.
 * @param {Field[]} fields @param {string} text
 */
export function fitsForm(fields, text) {
  if (!isJson(text)) return false;
  const input = parse(text);
  if (!(input instanceof Map)) return false;
  return [...input].every(([name, value]) => {
    const [field, json] = [fields.find((field) => field.name === name), write(value)];
    if (field?.kind === "text") return json[0] === '"' && /^[^\r\n]+$/.test(JSON.parse(json));
    if (field?.kind === "choice") return field.choices.includes(json);
    return field?.kind === "number" ? NUMBER.test(json) : field?.kind === "json";
  });
}

/**
 * Fills the fields from JSON that fits them. An empty input gives the schema's defaults.
 * @param {Field[]} fields @param {string} text
 */
export function valuesOf(fields, text) {
  const input = /** @type {Map<string, Exact>} */ (parse(text));
  const valueOf = (/** @type {Field} */ { name, kind, schema }) => {
    const given = input.get(name);
    const json = given ? write(given) : input.size ? "" : (JSON.stringify(schema.default) ?? "");
    return kind === "text" && json ? `${JSON.parse(json) ?? ""}` : json;
  };
  return new Map(fields.map((field) => [field.name, valueOf(field)]));
}

/**
 * Writes the input, but for its files.
 * @param {Field[]} fields @param {Map<string, string>} values
 */
export function textOf(fields, values) {
  const input = new Map();
  for (const { name, kind, isFile } of fields) {
    const value = values.get(name) ?? "";
    const json = kind === "text" ? value && JSON.stringify(value) : value.trim();
    if (isFile || !json) continue;
    if (kind === "number" && !NUMBER.test(json))
      throw new Error(`“${name}” must be a number, such as 12 or 0.5.`);
    if (!isJson(json)) throw new Error(`“${name}” must be JSON, with text in double quotes.`);
    input.set(name, parse(json));
  }
  return write(input);
}

/**
 * Returns each chosen file, with the name of its part in the request.
 * @param {HTMLFormElement} form
 */
export function readFiles(form) {
  const inputs = /** @type {HTMLInputElement[]} */ ([...form.querySelectorAll("input[type=file]")]);
  return inputs.flatMap(({ files, dataset }) =>
    [...(files ?? [])].map((file) => /** @type {[string, File]} */ ([dataset.part ?? "", file])),
  );
}

/** @param {Field} field @param {string} value @param {(value: string) => void} set */
export function drawField({ name, schema, kind, choices, isRequired }, value, set) {
  const common = { id: `field-${name}`, required: isRequired };
  const typed = { ...common, value, onInput: withValue(set) };
  const option = (/** @type {string} */ json) =>
    h("option", { value: json }, json[0] === '"' ? JSON.parse(json) : json);
  const control = {
    text: () => h("input", typed),
    number: () =>
      h("input", {
        ...typed,
        placeholder: schema.type === "integer" ? "a whole number" : "a number",
      }),
    choice: () =>
      h("select", { ...common, value, onChange: withValue(set) }, ["", ...choices].map(option)),
    json: () =>
      h("textarea", {
        ...typed,
        rows: 3,
        spellcheck: false,
        placeholder: schema.type === "array" ? "a list, as JSON" : "JSON",
      }),
    file: () => h("input", { ...common, type: "file", "data-part": name }),
    files: () => h("input", { ...common, type: "file", multiple: true, "data-part": `${name}[]` }),
  }[kind]();
  return h(
    "label",
    { key: name },
    h(
      "span",
      {},
      schema.title ?? name,
      !isRequired && h("span", { class: "quiet" }, " (optional)"),
    ),
    control,
    schema.description && h("small", { class: "quiet" }, schema.description),
  );
}

/** @param {string} text */
function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}
