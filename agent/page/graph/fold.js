// Makes a large graph small enough to read, and quick to lay out.

import { groupBy } from "../format.js";

const MOST_PLAIN_STEPS = 40;
const MOST_BOXES = 300;
/** The layout's time grows with the layers that edges cross, all counted. */
const MOST_CROSSED_LAYERS = 2000;

/** @typedef {{boxes: GraphStep[][], edges: GraphEdge[]}} Folded Each box holds one step or more. */

/** @param {WorkflowGraph} graph @returns {Folded & {hiddenEdges: number}} */
export function fold({ steps, edges }) {
  let folded = { boxes: steps.map((step) => [step]), edges };
  if (steps.length > MOST_PLAIN_STEPS) {
    // First by what they call; if that is not enough, whatever they call.
    folded = foldAlike(folded, ([step]) => `${step.kind} ${step.target}`);
    if (folded.boxes.length > MOST_BOXES) folded = foldAlike(folded, ([step]) => step.kind);
  }
  const depths = depthsOf(folded);
  const crossed = (/** @type {GraphEdge} */ edge) => depths[edge.to] - depths[edge.from] - 1;
  let left = MOST_CROSSED_LAYERS;
  const kept = [...folded.edges]
    .sort((a, b) => crossed(a) - crossed(b))
    .filter((edge) => (left -= crossed(edge)) >= 0);
  return { boxes: folded.boxes, edges: kept, hiddenEdges: folded.edges.length - kept.length };
}

/**
 * Joins those side by side, and then those in a row.
 * @param {Folded} graph @param {(box: GraphStep[]) => string} likeness
 */
function foldAlike(graph, likeness) {
  const depths = depthsOf(graph);
  const narrow = join(
    graph,
    graph.boxes.map((box, at) => `${depths[at]} ${likeness(box)}`),
  );

  const [layers, keys] = [depthsOf(narrow), narrow.boxes.map((_, at) => `${at}`)];
  const widths = groupBy(layers, String);
  const isAlone = (/** @type {number} */ at) => widths.get(`${layers[at]}`)?.length === 1;
  for (const { from, to } of [...narrow.edges].sort((a, b) => layers[a.to] - layers[b.to])) {
    const isNext = layers[to] === layers[from] + 1 && isAlone(from) && isAlone(to);
    const areSingle = narrow.boxes[from].length + narrow.boxes[to].length === 2;
    if (isNext && areSingle && likeness(narrow.boxes[from]) === likeness(narrow.boxes[to]))
      keys[to] = keys[from];
  }
  return join(narrow, keys);
}

/**
 * The longest way to each box.
 * @param {Folded} graph
 */
function depthsOf({ boxes, edges }) {
  const [depths, awaited] = [boxes.map(() => 0), boxes.map(() => 0)];
  for (const edge of edges) awaited[edge.to] += 1;
  const leaving = groupBy(edges, (edge) => `${edge.from}`);
  const ready = [...boxes.keys()].filter((at) => !awaited[at]);
  for (const at of ready) {
    for (const { to } of leaving.get(`${at}`) ?? []) {
      depths[to] = Math.max(depths[to], depths[at] + 1);
      if (--awaited[to] === 0) ready.push(to);
    }
  }
  return depths;
}

/**
 * Boxes with the same key become one.
 * @param {Folded} graph @param {string[]} keys @returns {Folded}
 */
function join({ boxes, edges }, keys) {
  const groups = groupBy([...boxes.keys()], (at) => keys[at]);
  const places = new Map([...groups.keys()].map((key, at) => [key, at]));
  const place = (/** @type {number} */ at) => places.get(keys[at]) ?? 0;
  const moved = edges.map(({ from, to, bytes }) => ({ from: place(from), to: place(to), bytes }));
  const bundles = groupBy(
    moved.filter(({ from, to }) => from !== to),
    ({ from, to }) => `${from} ${to}`,
  );
  return {
    boxes: [...groups.values()].map((members) => members.flatMap((at) => boxes[at])),
    edges: [...bundles.values()].map((bundle) => {
      const bytes = bundle.reduce((sum, edge) => sum + (edge.bytes ?? 0), 0);
      return { ...bundle[0], bytes: bundle[0].bytes === null ? null : bytes };
    }),
  };
}
