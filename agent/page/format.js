// Numbers and names, as people read them.

/** @param {number | null} bytes */
export function size(bytes) {
  if (!bytes) return "–";
  const power = Math.min(Math.floor(Math.log2(bytes) / 10), 4);
  const scaled = bytes / 1024 ** power;
  return `${scaled.toFixed(power && scaled < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 5e-7) return "–";
  if (seconds < 1e-3) return `${(seconds * 1e6).toFixed(0)} µs`;
  if (seconds < 1) return `${(seconds * 1e3).toFixed(1)} ms`;
  if (seconds < 120) return `${seconds.toFixed(2)} s`;
  if (seconds < 7200) return `${(seconds / 60).toFixed(1)} min`;
  return seconds < 172800
    ? `${(seconds / 3600).toFixed(1)} h`
    : `${(seconds / 86400).toFixed(1)} d`;
}

const MOMENT = new Intl.DateTimeFormat([], {
  dateStyle: "medium",
  timeStyle: "medium",
  hourCycle: "h23",
});
const CLOCK = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });

/**
 * The date and the time, in the browser's time zone.
 * @param {string | number} time
 */
export const moment = (time) => MOMENT.format(new Date(time));

/**
 * The time of day, in the browser's time zone.
 * @param {string | number} time
 */
export const clock = (time) => CLOCK.format(new Date(time));

/**
 * Such as `1 run` or `3 runs`.
 * @param {number} number @param {string} noun
 */
export const count = (number, noun) =>
  `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/**
 * A node's colour, which depends only on its name.
 * @param {string} node
 */
export function hue(node) {
  const number = [...node].reduce((sum, letter) => (sum * 31 + letter.charCodeAt(0)) % 100_003, 0);
  // By the golden angle, names that count up get hues that lie far apart.
  return Math.round(number * 137.508) % 360;
}

/**
 * Returns a test of whether any of some texts contains the search, in either case.
 * @param {string} search
 */
export function finder(search) {
  const wanted = search.trim().toLowerCase();
  return (/** @type {(string | null | undefined)[]} */ ...texts) =>
    texts.some((text) => text?.toLowerCase().includes(wanted));
}

/** @param {RunSummary} run */
export function took(run) {
  return run.duration_seconds === null ? null : duration(run.duration_seconds);
}

/**
 * Such as `count[3]`, or `count[3](2)` in a loop.
 * @param {{step: string, items: number[], turns?: number[]}} of
 */
export const stepName = ({ step, items, turns = [] }) =>
  [step, ...items.map((item) => `[${item}]`), ...turns.map((turn) => `(${turn})`)].join("");

/**
 * Such as `count[3] #2`, or `count[3] (redrive 1)`.
 * @param {Attempt} of
 */
export const attemptName = (of) =>
  inRedrive(stepName(of) + (of.attempt > 1 ? ` #${of.attempt}` : ""), of.redrive);

/** @param {string} name @param {number} redrive */
export const inRedrive = (name, redrive) => (redrive ? `${name} (redrive ${redrive})` : name);

/** @param {StepError} error */
export const errorText = (error) =>
  [error.type ?? error.kind, error.message].filter(Boolean).join(": ");

/** @param {string} text @param {number} most */
export const clip = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

/**
 * Keeps the order in which the keys first come.
 * @template T @param {T[]} items @param {(item: T) => string} keyOf
 */
export function groupBy(items, keyOf) {
  /** @type {Map<string, T[]>} */
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    groups.get(key)?.push(item) ?? groups.set(key, [item]);
  }
  return groups;
}
