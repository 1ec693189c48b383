import { get, path, watch } from "../api.js";
import { badge, facts, fill, h, notice } from "../dom.js";
import { size } from "../format.js";

/** @type {View} */
export function nodes(main, signal) {
  const list = h("div");
  const help =
    "Asked is the memory that a node's instances may have, and used is what they hold. What is reclaimed from their limits goes to the store.";
  main.append(h("h1", {}, "Nodes"), h("p", { class: "quiet" }, help), list);
  const load = () => Promise.all([get(path`nodes`, signal), get(path`usage`, signal)]);
  watch(
    signal,
    load,
    ([{ nodes, warnings }, usage]) => {
      /** @type {Map<string, NodeUsage>} */
      const byName = new Map(usage.nodes.map((/** @type {NodeUsage} */ it) => [it.name, it]));
      const cards = nodes.map((/** @type {Member} */ node) => card(node, byName.get(node.name)));
      fill(list, warnings.map(notice), h("div", { class: "cards" }, cards));
    },
    2000,
  );
}

/** @param {Member} node @param {NodeUsage | undefined} usage */
function card(node, usage) {
  const cutOff = usage?.unreachable.join(", ");
  return h(
    "section",
    { class: "card node" },
    h("div", { class: "heading" }, h("h2", {}, node.name), badge(node.status)),
    h("p", { class: "quiet" }, node.url, usage && ` · Levada ${usage.version}`),
    facts({
      Cores: `${node.cores}`,
      Memory: size(node.memory_bytes),
      Instances: usage && `${usage.instances} of ${node.slots}`,
      Calls: usage && `${usage.calls}`,
    }),
    usage ? meters(usage) : notice("It does not answer."),
    cutOff && h("p", { class: "notice bad" }, `It cannot reach ${cutOff}.`),
  );
}

/** @param {NodeUsage} usage */
function meters(usage) {
  const { asked_bytes, used_bytes, reclaimed_bytes, store_bytes, store_quota_bytes } = usage;
  const whole = Math.max(asked_bytes, used_bytes);
  /** @param {string} name @param {number} bytes @param {number} of */
  const meter = (name, bytes, of, more = "") => [
    h("span", {}, name),
    h(
      "span",
      { class: "track" },
      h("i", { class: name.toLowerCase(), "--width": bytes / (of || 1), hidden: !bytes }),
    ),
    h("span", { class: "number" }, (bytes ? size(bytes) : "0") + more),
  ];
  return h(
    "div",
    { class: "meters" },
    meter("Asked", asked_bytes, whole),
    meter("Used", used_bytes, whole),
    meter("Reclaimed", reclaimed_bytes, whole),
    meter("Gained", usage.gained_bytes, whole),
    meter("Store", store_bytes, store_quota_bytes, ` of ${size(store_quota_bytes)}`),
  );
}
