// Requests to the agent that served the page.

/** How long a read may wait for the start of its answer. */
const READ_TIMEOUT_MS = 60_000;

export const token = {
  get: () => sessionStorage.getItem("token"),
  set(/** @type {string} */ text) {
    if (text !== token.get()) token.forget();
    sessionStorage.setItem("token", text);
  },
  /** Also forgets all that its user has typed. */
  forget: () => sessionStorage.clear(),
};

/** An answer whose status is not a success. */
export class Refusal extends Error {
  /** @param {number} status @param {string} detail */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** No answer came, or only a part of one. */
export class NoAnswer extends Error {
  constructor() {
    super("the agent does not answer");
  }
}

/** @returns {never} */
function noAnswer() {
  throw new NoAnswer();
}

/** Returns the status of a refusal, and 0 for any other error. */
export const statusOf = (/** @type {unknown} */ error) =>
  error instanceof Refusal ? error.status : 0;

/** Returns true if a request that failed so may still have had its effect. */
export const isInDoubt = (/** @type {unknown} */ error) =>
  error instanceof NoAnswer || statusOf(error) >= 500;

/** Returns an error's message as a sentence. */
export function explain(/** @type {unknown} */ error) {
  const text = error instanceof Error ? error.message : `${error}`;
  // A first word that may be a name, such as `input.price`, keeps its case.
  return text.replace(/^[a-z](?=[a-z]* )/, (first) => first.toUpperCase()).replace(/[^.]$/, "$&.");
}

/** A template for paths under `/v1`, whose values stay one segment or parameter each. */
export function path(
  /** @type {TemplateStringsArray} */ fixed,
  /** @type {(string | number)[]} */ ...values
) {
  return `/v1/${String.raw(fixed, ...values.map(encodeURIComponent))}`;
}

/** Makes a query of the parameters that have a value. */
export function query(
  /** @type {Record<string, string | number | boolean | null | undefined>} */ values,
) {
  const given = Object.entries(values).filter(([, value]) => value || value === 0);
  return new URLSearchParams(given.map(([name, value]) => [name, `${value}`]));
}

/** @param {string} url @param {RequestInit} options */
export async function send(url, options = {}, secret = token.get()) {
  const headers = { ...options.headers, Authorization: `Bearer ${secret}` };
  // Chromium would make a request wait for an earlier one to the same address, to cache it.
  const answer = await fetch(url, { ...options, headers, cache: "no-store" }).catch(noAnswer);
  if (answer.ok) return answer;
  if (answer.status === 401 && secret && secret === token.get())
    dispatchEvent(new Event("refused"));
  const problem = await answer.json().catch(() => null);
  throw new Refusal(answer.status, problem?.detail ?? `the answer had the status ${answer.status}`);
}

/** @param {string} url @param {AbortSignal} [signal] */
export async function getText(url, signal, timeoutMs = READ_TIMEOUT_MS) {
  const request = new AbortController();
  const abort = () => request.abort();
  const timer = setTimeout(abort, timeoutMs);
  signal?.addEventListener("abort", abort);
  try {
    const answer = await send(url, { signal: request.signal });
    clearTimeout(timer);
    return await answer.text().catch(noAnswer);
  } finally {
    clearTimeout(timer);
    signal?.removeEventListener("abort", abort);
  }
}

/** @param {Parameters<typeof getText>} request @returns {Promise<any>} */
export const get = async (...request) => JSON.parse(await getText(...request));

/** @param {string} url @param {RequestInit} options @returns {Promise<any>} */
export async function post(url, options = {}) {
  const text = await (await send(url, { ...options, method: "POST" })).text().catch(noAnswer);
  return text ? JSON.parse(text) : null;
}
