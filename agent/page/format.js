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

/**
 * Since 1970. A `Date` would drop the microseconds.
 * @param {string} time
 */
export function seconds(time) {
  const [whole, fraction = "0"] = time.replace("Z", "").split(".");
  return Date.parse(`${whole}Z`) / 1e3 + Number(`0.${fraction}`);
}

/** @param {string} time */
export function moment(time) {
  return new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
}

/** @param {RunSummary} run */
export function took(run) {
  return run.duration_seconds === null ? null : duration(run.duration_seconds);
}

/**
 * Such as `count[3] #2`, or `count[3] (redrive 1)`.
 * @param {Omit<Attempt, "node">} of
 */
export function attemptName({ step, items, turns, attempt, redrive }) {
  const places = [...items.map((item) => `[${item}]`), ...turns.map((turn) => `(${turn})`)];
  return inRedrive(step + places.join("") + (attempt > 1 ? ` #${attempt}` : ""), redrive);
}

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
