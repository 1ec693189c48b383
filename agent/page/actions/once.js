// Requests that must not take effect twice. Each has an idempotency key, which stays the same until
// an answer says what became of it, even if the dialog is closed or the page is reloaded.

import { isInDoubt, post, Refusal, statusOf } from "../api.js";
import { moment } from "../format.js";
import { notice } from "../ui/parts.js";

/** @param {string} url @returns {{key: string, at: number} | null} */
const unanswered = (url) => JSON.parse(sessionStorage.getItem(`unanswered ${url}`) ?? "null");

const newKey = () =>
  `page-${[...crypto.getRandomValues(new Uint32Array(3))].map((word) => word.toString(36)).join("")}`;

/** @param {string} url @param {RequestInit} options */
export async function postOnce(url, options = {}) {
  const earlier = unanswered(url);
  const { key, at } = earlier ?? { key: newKey(), at: Date.now() };
  const settle = () => sessionStorage.removeItem(`unanswered ${url}`);
  sessionStorage.setItem(`unanswered ${url}`, JSON.stringify({ key, at }));
  try {
    const answer = await post(url, {
      ...options,
      headers: { ...options.headers, "Idempotency-Key": key },
    });
    settle();
    return answer;
  } catch (error) {
    // These two say that the key was used. Other refusals say nothing about an earlier try.
    const wasUsed = [410, 422].includes(statusOf(error));
    if (wasUsed || (!earlier && !isInDoubt(error))) settle();
    if (!earlier || !wasUsed) throw error;
    throw new Refusal(
      422,
      `your try of ${moment(at)} did work, so this one did nothing. Press again to do this as well`,
    );
  }
}

/**
 * Warns that the next request will repeat an earlier one.
 * @param {string} url
 */
export function earlierTry(url) {
  const earlier = unanswered(url);
  return (
    earlier &&
    notice(
      `Your try of ${moment(earlier.at)} has had no clear answer. If it worked, it will not be done again.`,
      "warn",
    )
  );
}
