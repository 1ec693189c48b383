// Saving files.

import { explain, send } from "../api.js";
import { announce } from "./announcements.js";

/** How long a browser gets to begin reading a file that is saved. */
const KEPT_MS = 60_000;

/** @param {string} name @param {() => Promise<Blob> | Blob} make */
export async function save(name, make) {
  try {
    const href = URL.createObjectURL(await make());
    Object.assign(document.createElement("a"), { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), KEPT_MS);
  } catch (error) {
    announce(`${name} was not saved. ${explain(error)}`, true);
  }
}

/**
 * A plain link would go without the token.
 * @param {string} name @param {string} url
 */
export const download = (name, url) => save(name, async () => (await send(url)).blob());
