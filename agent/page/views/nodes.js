import { get, path } from "../api.js";
import { duration, moment, size } from "../format.js";
import { useLive } from "../live.js";
import { LoadState, useSession } from "../session.js";
import { badge, facts, heading, nodeName, notice, quiet, table } from "../ui/parts.js";
import { h } from "../vendor/preact.js";

const HELP =
  "Asked is the memory that a node's instances may have, and used is what they hold. What is reclaimed from their limits goes to the store.";
const NO_CONTROLLER =
  "This agent cannot reach the controller. Runs go on, but nothing can be deployed, and no node is marked as down.";

/** @type {View} */
export function Nodes() {
  const { silence } = useSession();
  const live = useLive(
    async (signal) => {
      /** @type {[{nodes: Member[], warnings: string[]}, Usage]} */
      const [cluster, usage] = await Promise.all([
        get(path`nodes`, signal),
        get(path`usage`, signal),
      ]);
      return { ...cluster, usage };
    },
    [],
    { pauseMs: 2000 },
  );
  const isOld = Boolean(silence || live.error);
  const contents = (/** @type {NonNullable<typeof live.data>} */ { nodes, warnings, usage }) => [
    !usage.has_controller && notice(NO_CONTROLLER, "bad"),
    warnings.map((warning) => notice(warning, "warn")),
    h(
      "div",
      { class: "cards" },
      nodes.map((node) =>
        card(
          node,
          usage.nodes.find(({ name }) => name === node.name),
          isOld,
        ),
      ),
    ),
    quiet(HELP),
    usage.outages.length > 0 && [
      h("h2", {}, "Outages that this agent has seen"),
      table(["Of", "From", "To", ">Lasted"], usage.outages.map(outageRow), "outages"),
    ],
  ];
  return [h("h1", {}, "Nodes"), h(LoadState, { of: live }), live.data && contents(live.data)];
}

/** @param {Member} node @param {NodeUsage | undefined} usage @param {boolean} isOld */
function card(node, usage, isOld) {
  // The controller's word on a node can be out of date, so its own answer counts too.
  const status = isOld
    ? "unknown"
    : usage || node.status === "down"
      ? node.status
      : "not answering";
  const cutOff = usage?.unreachable.join(", ");
  return h(
    "section",
    { key: node.name, class: "card node", "data-node": node.name },
    heading(h("h2", {}, nodeName(node.name)), badge(status)),
    quiet(node.url, usage && ` · Levada ${usage.version}`),
    facts({
      Cores: `${node.cores}`,
      Memory: size(node.memory_bytes),
      Instances: usage && `${usage.instances} of ${node.slots}`,
      Calls: usage && `${usage.calls}`,
      Started: usage?.started_at && moment(usage.started_at),
    }),
    usage && meters(usage),
    cutOff && notice(`It cannot reach ${cutOff}.`, "bad"),
    usage?.database_problem &&
      notice(`It cannot write to the database: ${usage.database_problem}`, "bad"),
  );
}

/** @param {NodeUsage} usage */
function meters({
  asked_bytes,
  used_bytes,
  reclaimed_bytes,
  gained_bytes,
  store_bytes,
  store_quota_bytes,
}) {
  const whole = Math.max(asked_bytes, used_bytes);
  /** @param {string} name @param {number} bytes @param {number} of */
  const meter = (name, bytes, of, more = "") => [
    h("span", {}, name),
    h(
      "span",
      { class: "track" },
      bytes > 0 &&
        h("i", { class: name.toLowerCase(), style: { "--width": Math.min(1, bytes / (of || 1)) } }),
    ),
    h("span", { class: "number" }, (bytes ? size(bytes) : "0") + more),
  ];
  return h(
    "div",
    { class: "meters" },
    meter("Asked", asked_bytes, whole),
    meter("Used", used_bytes, whole),
    meter("Reclaimed", reclaimed_bytes, whole),
    meter("Gained", gained_bytes, whole),
    meter("Store", store_bytes, store_quota_bytes, ` of ${size(store_quota_bytes)}`),
  );
}

/** @param {Outage} outage */
function outageRow({ node, began_at, ended_at }) {
  const lasted = ended_at && duration((Date.parse(ended_at) - Date.parse(began_at)) / 1e3);
  const end = ended_at ? moment(ended_at) : h("span", { class: "bad" }, "still going on");
  return {
    key: `${node} ${began_at}`,
    cells: [node ? nodeName(node) : "the controller", moment(began_at), end, lasted],
  };
}
