// A value: its JSON, and the files in it.

import { explain, getText } from "../api.js";
import { count, finder, size } from "../format.js";
import { keysOf, parse, part, plain, write } from "../json.js";
import { useMemo, useState } from "../vendor/hooks.js";
import { h } from "../vendor/preact.js";
import { announce } from "./announcements.js";
import { button, heading, quiet, searchBox } from "./parts.js";
import { download, save } from "./save.js";

const MOST_CHARACTERS = 100_000;
const FILES_AT_FIRST = 10;
const MORE_FILES = 200;

/**
 * @typedef {object} Described
 * @property {Exact} value
 * @property {string[]} blobs The JSON Pointers of its bytes.
 * @property {string | null} blobsUrl Where those can be fetched, if they can.
 * @property {boolean} [isCut] True if this is only a preview.
 * @property {string | null} [url] Where the whole of a preview can be fetched, if it can.
 * @property {boolean} [isMasked] True if a secret in it was replaced by stars.
 */

/**
 * Reads a value as the API describes it.
 * @param {Exact} shown @returns {Described}
 */
export function described(shown) {
  const field = (/** @type {string} */ name) => plain(part(shown, name));
  return {
    value: part(shown, "value"),
    blobs: field("blobs"),
    blobsUrl: field("blobs_url"),
    isCut: !field("complete"),
    url: field("url"),
    isMasked: field("masked"),
  };
}

/** @param {{title: string, of: Described}} props */
export function Value({ title, of: given }) {
  const [whole, setWhole] = useState(/** @type {Described | null} */ (null));
  const [name, of] = [title.toLowerCase(), whole ?? given];
  const fetchWhole = (/** @type {string} */ url) =>
    getText(url).then(
      (text) => setWhole(described(parse(text))),
      (error) => announce(explain(error), true),
    );
  const text = useMemo(() => write(of.value, MOST_CHARACTERS), [of]);
  const saveAll = () =>
    save(`${name}.json`, () => new Blob([write(of.value), "\n"], { type: "application/json" }));
  return h(
    "section",
    { id: `${name}-value`, class: "value" },
    heading(
      h("h2", {}, title),
      !of.isCut &&
        button("Save as JSON", saveAll, {
          class: "plain",
          "aria-label": `Save the ${name} as JSON`,
        }),
    ),
    h("pre", { class: "card", tabindex: 0 }, text.slice(0, MOST_CHARACTERS)),
    text.length > MOST_CHARACTERS && quiet("This is only its beginning. Save it to see all."),
    of.isCut &&
      quiet(
        of.url
          ? [
              "This is a preview. ",
              button("Show all of it", () => fetchWhole(`${of.url}`), { class: "plain" }),
            ]
          : "It was too large to keep whole, so this is a preview.",
      ),
    of.isMasked && quiet("Stars stand for a secret."),
    of.blobs.length > 0 && of.blobsUrl && h(Files, { name, of }),
  );
}

/** @param {{name: string, of: Described}} props */
function Files({ name, of }) {
  const [search, setSearch] = useState("");
  const [most, setMost] = useState(FILES_AT_FIRST);
  const files = useMemo(
    () => of.blobs.map((pointer) => describeFile(name, of.value, pointer)),
    [of],
  );
  const matches = finder(search);
  const found = files.filter((file) => matches(file.name));
  const item = (/** @type {ReturnType<typeof describeFile>} */ { pointer, name, id, bytes }) =>
    h(
      "li",
      { key: pointer },
      button(name, () => download(name, `${of.blobsUrl}/${encodeURIComponent(id)}`), {
        class: "plain",
        title: "Save",
      }),
      h("span", { class: "quiet number" }, bytes ? size(bytes) : "empty"),
    );
  return h(
    "div",
    { class: "files" },
    heading(
      quiet(`${count(files.length, "file")} to save`),
      files.length > FILES_AT_FIRST &&
        searchBox(`find-${name}-file`, "Find a file", search, setSearch),
    ),
    h("ul", {}, found.slice(0, most).map(item)),
    found.length > most &&
      button(`Show more (${found.length - most} left)`, () => setMost(most + MORE_FILES)),
  );
}

/**
 * The `data` of a `{name, data}` has that name. Other bytes are named for their place.
 * @param {string} valueName @param {Exact} value @param {string} pointer
 */
function describeFile(valueName, value, pointer) {
  const keys = keysOf(pointer);
  const blob = plain(part(value, ...keys));
  const own = keys.at(-1) === "data" ? part(value, ...keys.slice(0, -1), "name") : "null";
  const given = typeof own === "string" && own[0] === '"' && plain(own);
  /** @type {string} */
  const name = given || [valueName, ...keys].join(".");
  return { pointer, name, id: `${blob?.$blob}`, bytes: Number(blob?.size) };
}
