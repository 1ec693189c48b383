// Lays a graph out and draws it: boxes coloured by node, and edges as thick as their values.

import { groupBy, hue, size } from "../format.js";
import { Graph, layout } from "../vendor/dagre.js";
import { h } from "../vendor/preact.js";

const CHARACTER_WIDTH = 7.8;
const LINE_HEIGHT = 16;
/** A longer name goes on in the next line. None is cut, since two might then look alike. */
const LINE = /.{1,24}(?:[_\- ]|$)|.{1,24}/gu;
const MOST_LABELLED_EDGES = 80;
/** These mark where something begins or ends, and are not steps. */
const MARKERS = ["input", "output", "on_failure", "catch", "finally"];

/** @param {GraphStep} step */
export const isStep = ({ kind }) => kind !== "join" && !MARKERS.includes(kind);

/**
 * Returns a box's title and its subtitle, where it has them.
 * @param {GraphStep[]} box
 */
export function captions(box) {
  const [{ step, kind, target }] = box;
  if (box.length > 1) {
    const shared = (/** @type {"target" | "kind"} */ key) =>
      box.every((other) => other[key] === box[0][key]) && box[0][key];
    return [
      `${shared("target") || shared("kind") || "step"} × ${box.length}`,
      `${step} … ${box.at(-1)?.step}`,
    ];
  }
  if (!isStep(box[0])) return kind === "join" ? [] : [kind];
  // A step without an id is named for its kind and line already.
  const [, keyword, line] = step.match(/^(\w+)@(\d+)$/) ?? [];
  if (target) return [step, `${kind} ${target}`];
  return line ? [keyword, `line ${line}`] : [step, kind];
}

/** @param {GraphStep[]} box */
const linesOf = (box) =>
  captions(box).flatMap((caption, at) =>
    (caption.match(LINE) ?? []).map((text) => ({ text, isQuiet: at > 0 })),
  );

/** @param {GraphStep[][]} boxes @param {GraphEdge[]} edges */
export function place(boxes, edges) {
  const graph = new Graph();
  const ranker = edges.length > 500 ? "tight-tree" : "network-simplex";
  graph.setGraph({ rankdir: "LR", nodesep: 18, ranksep: 28, marginx: 16, marginy: 16, ranker });
  boxes.forEach((box, at) => {
    const lines = linesOf(box);
    const width =
      Math.max(...lines.map(({ text, isQuiet }) => text.length * (isQuiet ? 0.85 : 1))) *
        CHARACTER_WIDTH +
      24;
    const height = lines.length * LINE_HEIGHT + (lines.length > 1 ? 20 : 14);
    graph.setNode(`${at}`, lines.length ? { width, height } : { width: 12, height: 12 });
  });
  const label = edges.length <= MOST_LABELLED_EDGES ? { width: 52, height: 18, labelpos: "c" } : {};
  for (const { from, to } of edges) graph.setEdge(`${from}`, `${to}`, { ...label });
  layout(graph);
  return graph;
}

/**
 * @param {GraphStep[][]} boxes @param {GraphEdge[]} edges @param {Graph} placed
 * @param {number[] | null} found The boxes that match a search, if there is one.
 * @param {(box: GraphStep[]) => void} onOpen
 */
export function draw(boxes, edges, placed, found, onOpen) {
  const { width, height } = placed.graph();
  const heaviest = edges.reduce((most, edge) => Math.max(most, edge.bytes ?? 0), 1024);
  const arrow = {
    id: "arrow",
    viewBox: "0 0 10 10",
    refX: 1,
    refY: 5,
    markerWidth: 11,
    markerHeight: 11,
    markerUnits: "userSpaceOnUse",
    orient: "auto",
  };
  const hasLabels = edges.length <= MOST_LABELLED_EDGES;
  return h(
    "svg",
    {
      viewBox: `0 0 ${width} ${height}`,
      class: found && "searched",
      style: { "--width": `${width}px` },
    },
    h("marker", arrow, h("path", { d: "M0 0 10 5 0 10z" })),
    edges.map((edge) =>
      drawEdge(edge, placed.edge(`${edge.from}`, `${edge.to}`), heaviest, hasLabels),
    ),
    boxes.map((box, at) =>
      drawBox(box, placed.node(`${at}`), Boolean(found?.includes(at)), onOpen),
    ),
  );
}

/**
 * @param {GraphEdge} edge
 * @param {ReturnType<Graph["edge"]>} placed
 * @param {number} heaviest
 * @param {boolean} hasLabel
 */
function drawEdge({ bytes, only_reads }, { points, x, y }, heaviest, hasLabel) {
  const [before, tip] = points.slice(-2);
  // It stops short, to leave room for its arrow.
  const share = Math.min(1, 10 / Math.hypot(tip.x - before.x, tip.y - before.y));
  const end = { x: tip.x + (before.x - tip.x) * share, y: tip.y + (before.y - tip.y) * share };
  const bends = points.slice(1, -1).map((point, at, all) => {
    const next = all[at + 1];
    return `Q${point.x} ${point.y} ${next ? `${(point.x + next.x) / 2} ${(point.y + next.y) / 2}` : `${end.x} ${end.y}`}`;
  });
  const labelWidth = size(bytes).length * 6.2 + 8;
  const thickness = 1.2 + 5 * Math.sqrt((bytes ?? 0) / heaviest);
  return h(
    "g",
    { class: only_reads ? "edge reads" : "edge" },
    h("title", {}, bytes ? size(bytes) : "no value has passed"),
    h("path", {
      d: `M${points[0].x} ${points[0].y}${bends.join("")}`,
      "stroke-width": thickness,
      "marker-end": "url(#arrow)",
    }),
    hasLabel &&
      Boolean(bytes) && [
        h("rect", { x: x - labelWidth / 2, y: y - 8, width: labelWidth, height: 16, rx: 8 }),
        h("text", { x, y: y + 4 }, size(bytes)),
      ],
  );
}

/**
 * @param {GraphStep[]} box
 * @param {ReturnType<Graph["node"]>} placed
 * @param {boolean} isFound
 * @param {(box: GraphStep[]) => void} onOpen
 */
function drawBox(box, { x, y, width, height }, isFound, onOpen) {
  const lines = linesOf(box);
  if (!lines.length) return h("circle", { cx: x, cy: y, r: 5 });
  const all = box.flatMap((step) => step.nodes).sort();
  const shares = [...groupBy(all, String)];
  const stripes = shares.map(([node, { length }]) => {
    const [left, part] = [all.indexOf(node), length].map(
      (count) => (count / all.length) * (width - 16),
    );
    return h("rect", {
      class: "hued",
      style: { "--hue": hue(node) },
      x: 8 + left,
      y: height - 9,
      width: part,
      height: 4,
    });
  });
  const onClick = () => onOpen(box);
  const onKeyUp = (/** @type {KeyboardEvent} */ event) => event.key === " " && onClick();
  const onKeyDown = (/** @type {KeyboardEvent} */ event) => {
    if (["Enter", " "].includes(event.key)) event.preventDefault();
    if (event.key === "Enter") onClick();
  };
  const opens = box.some(isStep);
  const isTinted = shares.length === 1;
  return h(
    "g",
    {
      class: ["box", isTinted && "tinted", isFound && "found"].filter(Boolean).join(" "),
      style: isTinted ? { "--hue": hue(all[0]) } : {},
      transform: `translate(${x - width / 2} ${y - height / 2})`,
      "data-kind": box[0].kind,
      ...(opens && { tabindex: 0, role: "button", onClick, onKeyDown, onKeyUp }),
    },
    h("rect", { class: "frame", width, height, rx: opens ? 7 : 15 }),
    stripes,
    lines.map(({ text, isQuiet }, at) =>
      h("text", { class: isQuiet && "quiet", x: width / 2, y: 20 + at * LINE_HEIGHT }, text),
    ),
  );
}
