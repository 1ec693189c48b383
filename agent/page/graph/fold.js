// Makes a large graph small enough to read, and quick to lay out, by putting steps in one box.

import { groupBy } from "../format.js";

const MOST_PLAIN_STEPS = 40;
const MOST_BOXES = 150;
/** Fewer boxes than this, side by side or in a row, are clearer apart. */
const LEAST_FOLDED = 4;
/** The layout's time grows with the layers that edges cross, all counted. */
const MOST_CROSSED_LAYERS = 2000;

/** @typedef {{boxes: number[][], edges: GraphEdge[]}} Folded Each box holds the indexes of its steps. */
/** @typedef {(box: number[]) => string} Likeness */
/** @typedef {(box: number[]) => boolean} IsEnd True for the input and the output. */

/**
 * Takes the gentlest way that leaves few enough boxes. Unless the result `isRough`, each path in it
 * is a path of the workflow.
 * @param {Pick<WorkflowGraph, "steps" | "edges">} graph
 */
export function fold({ steps, edges }) {
  /** @type {Folded} */
  let folded = { boxes: steps.map((_, at) => [at]), edges };
  /** @type {Likeness} */
  const byTarget = (box) =>
    [...new Set(box.map((at) => `${steps[at].kind} ${steps[at].target}`))].sort().join();
  /** @type {Likeness} */
  const byKind = ([first]) => steps[first].kind;
  /** @type {IsEnd} */
  const isEnd = ([first]) => ["input", "output"].includes(steps[first].kind);
  const isLarge = () => folded.boxes.length > MOST_BOXES;

  let hiddenEdges = 0;
  if (steps.length > MOST_PLAIN_STEPS) {
    // The path around a `switch` is no shortcut, since its cases may all be skipped.
    const direct = withoutShortcuts(folded, ({ from }) => steps[from].kind === "switch");
    hiddenEdges = edges.length - direct.edges.length;
    folded = foldTwins(foldRows(direct, byTarget), byTarget);
  } else {
    // The output waits for every branch of a last `parallel`, and so does that block's value.
    const isBlockValue = (/** @type {GraphEdge} */ { from, to }) =>
      steps[to].kind === "output" && steps[from].step.startsWith("parallel@");
    if (edges.some(isBlockValue))
      folded = withoutShortcuts(folded, ({ to }) => steps[to].kind !== "output");
  }
  if (isLarge()) folded = foldTwins(foldRows(folded, byKind), byTarget);
  const isRough = isLarge();
  for (const likeness of [byTarget, byKind]) {
    if (isLarge()) folded = foldRows(foldLayers(folded, likeness), byKind);
  }
  if (isLarge()) folded = foldBands(folded, isEnd);

  const depths = depthsOf(folded);
  const crossed = (/** @type {GraphEdge} */ edge) => depths[edge.to] - depths[edge.from] - 1;
  let left = MOST_CROSSED_LAYERS;
  const kept = [...folded.edges]
    .sort((a, b) => crossed(a) - crossed(b))
    .filter((edge) => (left -= crossed(edge)) >= 0);
  return {
    boxes: folded.boxes,
    edges: kept,
    hiddenEdges: hiddenEdges + folded.edges.length - kept.length,
    isRough,
  };
}

/**
 * Leaves out each edge whose ends a longer path joins too, unless it `isNeeded`.
 * @param {Folded} graph @param {(edge: GraphEdge) => boolean} isNeeded @returns {Folded}
 */
function withoutShortcuts(graph, isNeeded) {
  const { after } = neighboursOf(graph);
  // For each box, a bit for every box that it leads to in one edge, and in more than one.
  const [near, far] = [0, 1].map(() => graph.boxes.map(() => 0n));
  for (const at of inOrder(graph).reverse()) {
    for (const next of after[at]) {
      near[at] |= 1n << BigInt(next);
      far[at] |= near[next] | far[next];
    }
  }
  const isShortcut = (/** @type {GraphEdge} */ { from, to }) => (far[from] >> BigInt(to)) & 1n;
  return { ...graph, edges: graph.edges.filter((edge) => isNeeded(edge) || !isShortcut(edge)) };
}

/**
 * Joins like boxes in a row, where each has no other neighbour on the side of the next.
 * @param {Folded} graph @param {Likeness} likeness
 */
function foldRows(graph, likeness) {
  const [{ before, after }, kinds] = [neighboursOf(graph), graph.boxes.map(likeness)];
  const keys = graph.boxes.map((_, at) => `${at}`);
  for (const at of inOrder(graph)) {
    const [only, ...others] = before[at];
    if (
      only !== undefined &&
      !others.length &&
      after[only].length === 1 &&
      kinds[only] === kinds[at]
    )
      keys[at] = keys[only];
  }
  return join(graph, apartIfFew(keys));
}

/**
 * Joins like boxes side by side, if those before them and those after them are joined too. So two
 * branches share boxes only if they are alike from end to end.
 * @param {Folded} graph @param {Likeness} likeness
 */
function foldTwins(graph, likeness) {
  const [{ before, after }, depths] = [neighboursOf(graph), depthsOf(graph)];
  let keys = numbered(graph.boxes.map((box, at) => `${depths[at]} ${likeness(box)}`));
  // Each round splits the groups whose members have different neighbours, until none does.
  for (let groups = 0; groups < new Set(keys).size && groups <= MOST_BOXES;) {
    groups = new Set(keys).size;
    const known = keys;
    const keysOf = (/** @type {number[]} */ boxes) =>
      [...new Set(boxes.map((at) => known[at]))].sort().join();
    keys = numbered(
      apartIfFew(known.map((key, at) => `${key}/${keysOf(before[at])}/${keysOf(after[at])}`)),
    );
  }
  return new Set(keys).size > MOST_BOXES ? graph : join(graph, keys);
}

/**
 * Joins all like boxes that are equally far from the start.
 * @param {Folded} graph @param {Likeness} likeness
 */
function foldLayers(graph, likeness) {
  const depths = depthsOf(graph);
  return join(
    graph,
    graph.boxes.map((box, at) => `${depths[at]} ${likeness(box)}`),
  );
}

/**
 * Cuts the graph into bands of layers, and joins all boxes in each. Any graph is small after that.
 * @param {Folded} graph @param {IsEnd} isEnd
 */
function foldBands(graph, isEnd) {
  const depths = depthsOf(graph);
  const layers = depths.reduce((most, depth) => Math.max(most, depth + 1), 0);
  const band = (/** @type {number} */ at) => Math.floor((depths[at] / layers) * MOST_PLAIN_STEPS);
  return join(
    graph,
    graph.boxes.map((box, at) => (isEnd(box) ? `end ${at}` : `${band(at)}`)),
  );
}

/**
 * Gives each box of a small group a key of its own.
 * @param {string[]} keys
 */
function apartIfFew(keys) {
  const groups = groupBy(keys, String);
  return keys.map((key, at) => ((groups.get(key)?.length ?? 0) < LEAST_FOLDED ? `box ${at}` : key));
}

/**
 * Replaces keys by short ones.
 * @param {string[]} keys
 */
function numbered(keys) {
  const numbers = new Map([...new Set(keys)].map((key, number) => [key, number]));
  return keys.map((key) => `${numbers.get(key)}`);
}

/** @param {Folded} graph */
function neighboursOf({ boxes, edges }) {
  const [before, after] = [0, 1].map(() => boxes.map(() => /** @type {number[]} */ ([])));
  for (const { from, to } of edges) {
    before[to].push(from);
    after[from].push(to);
  }
  return { before, after };
}

/**
 * Lists the boxes, each after those that lead to it.
 * @param {Folded} graph
 */
function inOrder(graph) {
  const { before, after } = neighboursOf(graph);
  const awaited = before.map((boxes) => boxes.length);
  const ready = [...awaited.keys()].filter((at) => !awaited[at]);
  for (const at of ready) for (const next of after[at]) if (--awaited[next] === 0) ready.push(next);
  return ready;
}

/**
 * The length of the longest path to each box.
 * @param {Folded} graph
 */
function depthsOf(graph) {
  const [{ after }, depths] = [neighboursOf(graph), graph.boxes.map(() => 0)];
  for (const at of inOrder(graph))
    for (const next of after[at]) depths[next] = Math.max(depths[next], depths[at] + 1);
  return depths;
}

/**
 * Boxes with the same key become one. An edge that stands for several has the average of their sizes.
 * @param {Folded} graph @param {string[]} keys @returns {Folded}
 */
function join({ boxes, edges }, keys) {
  const places = numbered(keys).map(Number);
  const moved = edges.map((edge) => ({ ...edge, from: places[edge.from], to: places[edge.to] }));
  const bundles = groupBy(
    moved.filter(({ from, to }) => from !== to),
    ({ from, to }) => `${from} ${to}`,
  );
  return {
    boxes: [...groupBy([...boxes.keys()], (at) => keys[at]).values()].map((members) =>
      members.flatMap((at) => boxes[at]),
    ),
    edges: [...bundles.values()].map((bundle) => {
      const sizes = bundle.flatMap(({ bytes }) => bytes ?? []);
      return {
        ...bundle[0],
        only_reads: bundle.every((edge) => edge.only_reads),
        bytes: sizes.length ? sizes.reduce((sum, bytes) => sum + bytes) / sizes.length : null,
      };
    }),
  };
}
