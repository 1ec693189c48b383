// What functions printed, followed until the run ends.

import { get, path, query } from "../api.js";
import { attemptName, clock, count, finder } from "../format.js";
import { useLive } from "../live.js";
import { LoadState } from "../session.js";
import { button, droppedNotices, heading, quiet, searchBox, unanswered } from "../ui/parts.js";
import { save } from "../ui/save.js";
import { useLayoutEffect, useMemo, useRef, useState } from "../vendor/hooks.js";
import { h } from "../vendor/preact.js";

const MOST_LINES = 5000;

/** @typedef {{step: Step, until: string | undefined}} Only One attempt, and when the next of its name began. */
/** @typedef {Logs & {first: number}} Followed `first` counts the lines before its first. */

/** @param {{run: Run, only?: Only}} props */
export function LogView({ run, only }) {
  const [search, setSearch] = useState("");
  // A redrive goes on after the lines so far, so that those keep their elements.
  const latest = useRef(/** @type {Followed | null} */ (null));
  const live = useLive(
    async (signal) => (latest.current = await readOn(run.id, only, latest.current, signal)),
    [run.ended_at, run.redrives],
    {
      isFinal: ({ ended, missing_nodes }) =>
        ended && run.ended_at !== null && !missing_nodes.length,
    },
  );
  const {
    lines = [],
    first = 0,
    dropped = [],
    missing_nodes = [],
  } = live.data ?? /** @type {Partial<Followed>} */ ({});
  const rows = useMemo(() => {
    const matches = finder(search);
    const row = (/** @type {LogLine} */ line, /** @type {number} */ at) =>
      matches(line.text, attemptName(line)) &&
      h(
        "div",
        { key: first + at },
        h(
          "span",
          { class: "quiet", title: line.node },
          clock(line.at),
          !only && ` ${attemptName(line)}`,
        ),
        " ",
        line.text,
      );
    return lines.map(row).filter(Boolean);
  }, [first, lines.length, search]);
  const box = useMemo(() => rows.length > 0 && h(Scroller, { rows }), [rows]);

  const saveAll = () => save(`${run.id}.log`, () => readAll(run.id, only));
  const none = lines.length
    ? "No line matches."
    : dropped.length || missing_nodes.length
      ? "No line is on record."
      : "Nothing was printed.";
  return h(
    "section",
    { class: "log" },
    heading(
      h("h2", {}, "Logs"),
      lines.length > 0 && [
        button("Save all lines", saveAll, { class: "plain" }),
        searchBox(only ? "find-step-line" : "find-line", "Find a line", search, setSearch),
      ],
    ),
    h(LoadState, { of: live }),
    unanswered(missing_nodes),
    droppedNotices(dropped),
    box || (live.data && quiet(none)),
    first > 0 &&
      quiet(
        `These are the last ${count(lines.length, "line")}. Save all lines to see the earlier ones.`,
      ),
  );
}

/**
 * Stays at its end, unless the user has scrolled away from it.
 * @param {{rows: Child[]}} props
 */
function Scroller({ rows }) {
  const ref = useRef(/** @type {HTMLElement | null} */ (null));
  const box = ref.current;
  const wasAtEnd = !box || box.scrollTop + box.clientHeight >= box.scrollHeight - 4;
  useLayoutEffect(
    () => void (wasAtEnd && ref.current?.scrollTo(0, ref.current.scrollHeight)),
    [rows],
  );
  return h("div", { ref, class: "card logs", role: "log", tabindex: 0 }, rows);
}

/**
 * Reads one page of the lines, from a cursor or else with `tail`.
 * @param {string} id @param {Only | undefined} only @param {{cursor?: string, tail?: number}} from
 * @param {AbortSignal} [signal] @returns {Promise<Logs>}
 */
async function readPage(id, only, from, signal) {
  const { step, items, turns, attempt, redrive } = only?.step ?? {};
  const own = { step, items: items?.join(), turns: turns?.join(), attempt, redrive };
  /** @type {Logs} */
  const page = await get(
    `${path`runs/${id}/logs`}?${query({ ...own, ...from, limit: from.tail ? null : MOST_LINES })}`,
    signal,
  );
  if (!only) return page;
  // A recovery repeats an attempt under the same name.
  const isOwn = (/** @type {LogLine} */ { node, at }) =>
    node === only.step.node && at >= only.step.queued_at && !(only.until && at >= only.until);
  return { ...page, lines: page.lines.filter(isOwn) };
}

/**
 * Reads on to the end, and keeps the last lines.
 * @param {string} id @param {Only | undefined} only @param {Followed | null} last @param {AbortSignal} signal
 * @returns {Promise<Followed>}
 */
async function readOn(id, only, last, signal) {
  const page = await readPage(
    id,
    only,
    last ? { cursor: last.next } : { tail: MOST_LINES },
    signal,
  );
  const all = [...(last?.lines ?? []), ...page.lines];
  const excess = Math.max(all.length - MOST_LINES, 0);
  const followed = {
    ...page,
    lines: all.slice(excess),
    first: (last?.first ?? page.omitted) + excess,
  };
  return page.more ? readOn(id, only, followed, signal) : followed;
}

/** @param {string} id @param {Only | undefined} only */
async function readAll(id, only) {
  const pieces = [];
  for (let page = /** @type {Logs | null} */ (null); !page || page.more;) {
    page = await readPage(id, only, { cursor: page?.next });
    pieces.push(
      page.lines
        .map((line) => `${line.at} ${line.node} ${attemptName(line)} ${line.text}\n`)
        .join(""),
    );
  }
  return new Blob(pieces, { type: "text/plain" });
}
