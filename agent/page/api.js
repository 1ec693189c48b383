// Requests to the agent that served the page.

export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (/** @type {string} */ text) => sessionStorage.setItem("token", text),
  forget: () => sessionStorage.removeItem("token"),
};

export class Refusal extends Error {
  /** @param {number} status @param {string} detail */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** A template for paths under `/v1`, whose values stay one segment or parameter each. */
export function path(/** @type {TemplateStringsArray} */ fixed, /** @type {string[]} */ ...values) {
  return `/v1/${String.raw(fixed, ...values.map(encodeURIComponent))}`;
}

/** @param {string} url @param {RequestInit} options */
export async function send(url, options = {}) {
  const answer = await fetch(url, {
    ...options,
    headers: { Authorization: `Bearer ${token.get()}` },
  });
  if (answer.ok) return answer;
  if (answer.status === 401 && token.get()) {
    token.forget();
    dispatchEvent(new Event("refused"));
  }
  const problem = await answer.json().catch(() => ({ detail: answer.statusText }));
  throw new Refusal(answer.status, problem.detail);
}

/** @param {string} url @param {AbortSignal} [signal] @returns {Promise<any>} */
export const get = async (url, signal) => (await send(url, { signal })).json();

/** @param {unknown} error */
export function explain(error) {
  return error instanceof Refusal ? error.message : `The agent does not answer (${error}).`;
}

/**
 * Shows it above the view. Null takes it away.
 * @param {unknown} error
 */
export function report(error) {
  const banner = /** @type {HTMLElement} */ (document.getElementById("trouble"));
  banner.hidden = error === null;
  banner.textContent = error === null ? "" : explain(error);
}

/**
 * Loads about every second and shows what has changed, until `show` gives true or the signal ends.
 * @template T
 * @param {AbortSignal} signal @param {() => Promise<T>} load @param {(loaded: T) => boolean | void} show
 */
export async function watch(signal, load, show, pauseMs = 1000) {
  let [shown, hasFailed] = ["", false];
  while (!signal.aborted) {
    const began = performance.now();
    try {
      const loaded = await load();
      if (signal.aborted) return;
      if (hasFailed) report(null);
      hasFailed = false;
      const text = JSON.stringify(loaded);
      if (text !== shown && show(loaded)) return;
      shown = text;
    } catch (error) {
      if (signal.aborted) return;
      report(error);
      hasFailed = true;
      if (error instanceof Refusal && [400, 403, 404].includes(error.status)) return;
    }
    // Watching takes at most a fifth of the time, and none in a hidden tab.
    const pause = Math.max(pauseMs, 4 * (performance.now() - began));
    do await new Promise((resume) => setTimeout(resume, pause));
    while (document.hidden && !signal.aborted);
  }
}
