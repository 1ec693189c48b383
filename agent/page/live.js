// Keeps what a view shows up to date.

import { statusOf } from "./api.js";
import { useLayoutEffect, useRef, useState } from "./vendor/hooks.js";

/** A slow answer lengthens the pause after it, up to this. */
const LONGEST_PAUSE_MS = 5000;

/** Makes every view load again at once. */
export const refresh = () => dispatchEvent(new Event("refresh"));

/** @param {string} name @param {(event: any) => void} listener */
export function useEvent(name, listener) {
  const latest = useRef(listener);
  latest.current = listener;
  useLayoutEffect(() => {
    const listen = (/** @type {Event} */ event) => latest.current(event);
    addEventListener(name, listen);
    return () => removeEventListener(name, listen);
  }, [name]);
}

/**
 * Loads again and again, until `isFinal` says that nothing more can change. A failed load is always
 * tried again. When one of `keys` changes, it begins anew and keeps the old data meanwhile.
 * @template T
 * @param {(signal: AbortSignal, last: T | null) => Promise<T>} load
 * @param {unknown[]} keys
 * @param {{pauseMs?: number, isFinal?: (data: T) => boolean}} options
 * @returns {Live<T>}
 */
export function useLive(load, keys, { pauseMs = 1000, isFinal = () => false } = {}) {
  const [live, setLive] = useState(/** @type {Live<T>} */ ({ data: null, at: 0, error: null }));
  useLayoutEffect(() => {
    const life = new AbortController();
    const pauses = new Pauses(life.signal);
    const follow = async () => {
      let [last, lastText] = [/** @type {T | null} */ (null), ""];
      while (!life.signal.aborted) {
        const began = performance.now();
        try {
          const data = await load(life.signal, last);
          if (life.signal.aborted) return;
          const isDone = isFinal(data);
          // Equal data keeps its identity, so that nothing is computed from it again.
          const text = isDone || data === last ? lastText : JSON.stringify(data);
          if (isDone || text !== lastText) [last, lastText] = [data, text];
          setLive({ data: last, at: Date.now(), error: null });
          if (isDone) return;
        } catch (error) {
          if (life.signal.aborted) return;
          const isGone = [403, 404, 410].includes(statusOf(error));
          setLive((old) => ({ ...old, data: isGone ? null : old.data, error }));
        }
        await pauses.wait(
          Math.max(pauseMs, Math.min(4 * (performance.now() - began), LONGEST_PAUSE_MS)),
        );
      }
    };
    follow();
    return () => life.abort();
  }, keys);
  return live;
}

/**
 * Loads until that has worked once.
 * @type {typeof useLive}
 */
export const useLoaded = (load, keys) =>
  useLive(load, keys, { pauseMs: 2000, isFinal: () => true });

/** The pauses between loads. A refresh cuts one short, and a hidden tab prolongs it. */
class Pauses {
  isDue = false;
  wake = () => {};

  /** @param {AbortSignal} signal */
  constructor(signal) {
    const hurry = () => {
      this.isDue = true;
      this.wake();
    };
    addEventListener("refresh", hurry, { signal });
    document.addEventListener("visibilitychange", hurry, { signal });
  }

  /** @param {number} ms */
  async wait(ms) {
    const timer = setTimeout(() => {
      this.isDue = true;
      this.wake();
    }, ms);
    while (!this.isDue || document.hidden)
      await new Promise((wake) => (this.wake = () => wake(null)));
    clearTimeout(timer);
    this.isDue = false;
  }
}
