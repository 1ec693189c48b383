import { get, path } from "../api.js";
import { moment } from "../format.js";
import { useLive } from "../live.js";
import { notice } from "../ui/parts.js";

const PAUSE_MS = 10_000;
const MOST_SHOWN = 3;

/**
 * Names the nodes that went down during a run, which may explain its gaps and repeated steps.
 * @param {{run: Run}} props
 */
export function Outages({ run: { created_at, ended_at } }) {
  /** @type {Live<Usage>} */
  const { data } = useLive((signal) => get(path`usage`, signal), [ended_at], {
    pauseMs: PAUSE_MS,
    isFinal: (/** @type {Usage} */ { outages }) =>
      ended_at !== null && outages.every((outage) => outage.ended_at),
  });
  const during = data?.outages.filter(
    ({ node, began_at }) => node && began_at >= created_at && (!ended_at || began_at <= ended_at),
  );
  return during
    ?.slice(0, MOST_SHOWN)
    .map(({ node, began_at, ended_at }) =>
      notice(
        `Node ${node} went down during this run, on ${moment(began_at)}. ${ended_at ? `That ended on ${moment(ended_at)}.` : "It is still down."}`,
        "warn",
      ),
    );
}
