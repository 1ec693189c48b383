// A workflow's graph: boxes coloured by node, and edges as thick as their bytes.

import { button, dialog, fill, h, svg, table } from "../dom.js";
import { clip, groupBy, size } from "../format.js";
import { Graph, layout } from "../vendor/dagre.js";
import { fold } from "./fold.js";

const CHARACTER_WIDTH = 7.6;
const MOST_CHARACTERS = 26;
const MOST_LABELLED_EDGES = 80;
/** Below this the text cannot be read, so the picture scrolls instead. */
const LEAST_FITTED_SCALE = 0.7;

export class Picture {
  canvas = h("div", {
    class: "canvas",
    tabindex: 0,
    role: "group",
    "aria-label": "The workflow's graph",
  });
  legend = h("p", { class: "legend" });
  /** @type {number | null} */ scale = null;
  /** @type {{shape: string, placed: Graph} | null} */ laidOut = null;

  constructor() {
    const zoom = (/** @type {number} */ factor) => () => this.zoom((this.scale ?? 1) * factor);
    const controls = h(
      "div",
      { class: "controls" },
      button("−", zoom(0.8), { "aria-label": "Zoom out" }),
      button("+", zoom(1.25), { "aria-label": "Zoom in" }),
      button("Fit", () => this.zoom(this.fittingScale())),
    );
    this.element = h(
      "section",
      { class: "card graph" },
      h("div", { class: "heading" }, this.legend, controls),
      this.canvas,
    );
  }

  /** @param {WorkflowGraph} graph */
  show(graph) {
    const { boxes, edges, hiddenEdges } = fold(graph);
    const hasLabels = edges.length <= MOST_LABELLED_EDGES;
    // New figures move nothing.
    if (this.laidOut?.shape !== graph.version) {
      [this.laidOut, this.scale] = [
        { shape: graph.version, placed: place(boxes, edges, hasLabels) },
        null,
      ];
    }
    const { placed } = this.laidOut;
    const nodes = [...new Set(graph.steps.flatMap((step) => step.nodes))].sort();
    // The golden angle keeps any number of hues apart.
    const hue = (/** @type {string} */ node) => (200 + nodes.indexOf(node) * 137.5) % 360;
    const heaviest = edges.reduce((most, edge) => Math.max(most, edge.bytes ?? 0), 1024);
    const { width, height } = placed.graph();
    const { scrollLeft, scrollTop } = this.canvas;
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
    fill(
      this.canvas,
      svg(
        "svg",
        { viewBox: `0 0 ${width} ${height}`, "--width": `${width}px` },
        svg("marker", arrow, svg("path", { d: "M0 0 10 5 0 10z" })),
        edges.map((edge) =>
          drawEdge(edge, placed.edge(`${edge.from}`, `${edge.to}`), heaviest, hasLabels),
        ),
        boxes.map((box, at) => drawBox(box, placed.node(`${at}`), hue)),
      ),
    );
    this.zoom(this.scale ?? Math.max(this.fittingScale(), LEAST_FITTED_SCALE));
    this.canvas.scrollTo(scrollLeft, scrollTop);
    fill(
      this.legend,
      nodes.map((node) => h("span", {}, h("i", { class: "hued", "--hue": hue(node) }), node)),
      h(
        "span",
        {},
        edges[0]?.bytes === null
          ? "No run has ended yet"
          : "Edges show the bytes of an average run",
      ),
      boxes.length < graph.steps.length &&
        h("span", {}, `${graph.steps.length - 2} steps; similar ones share a box`),
      hiddenEdges > 0 && h("span", {}, `${hiddenEdges} long edges are left out`),
    );
  }

  fittingScale() {
    return Math.min(1.15, this.canvas.clientWidth / (this.laidOut?.placed.graph().width ?? 1));
  }

  /** @param {number} scale */
  zoom(scale) {
    this.scale = Math.min(Math.max(scale, 0.02), 4);
    this.canvas.style.setProperty("--scale", `${this.scale}`);
  }
}

/** @param {GraphStep[]} box */
function captions(box) {
  const [{ step, kind, target }] = box;
  if (box.length > 1) {
    const isUniform = box.every((other) => other.target === target);
    return [`${(isUniform && target) || kind} × ${box.length}`, `${step} …`];
  }
  if (kind === "join") return [];
  return ["input", "output", "on_failure"].includes(kind) ? [kind] : [step, target ? `${kind} ${target}` : kind];
}

/** @param {GraphStep[][]} boxes @param {GraphEdge[]} edges @param {boolean} hasLabels */
function place(boxes, edges, hasLabels) {
  const graph = new Graph();
  const ranker = edges.length > 500 ? "tight-tree" : "network-simplex";
  graph.setGraph({ rankdir: "LR", nodesep: 18, ranksep: 36, marginx: 16, marginy: 16, ranker });
  boxes.forEach((box, at) => {
    const lines = captions(box).map((line) => Math.min(line.length, MOST_CHARACTERS));
    const room = {
      width: Math.max(...lines) * CHARACTER_WIDTH + 24,
      height: lines.length > 1 ? 52 : 30,
    };
    graph.setNode(`${at}`, lines.length ? room : { width: 12, height: 12 });
  });
  for (const { from, to } of edges) {
    graph.setEdge(`${from}`, `${to}`, hasLabels ? { width: 50, height: 22, labelpos: "c" } : {});
  }
  layout(graph);
  return graph;
}

/** @param {GraphEdge} edge @param {ReturnType<Graph["edge"]>} placed @param {number} heaviest @param {boolean} hasLabel */
function drawEdge({ bytes }, { points, x, y }, heaviest, hasLabel) {
  const [before, tip] = points.slice(-2);
  // It stops short, to leave room for its arrow.
  const share = Math.min(1, 10 / Math.hypot(tip.x - before.x, tip.y - before.y));
  const end = { x: tip.x + (before.x - tip.x) * share, y: tip.y + (before.y - tip.y) * share };
  const bends = points.slice(1, -1).map((point, at, all) => {
    const next = all[at + 1];
    return `Q${point.x} ${point.y} ${next ? `${(point.x + next.x) / 2} ${(point.y + next.y) / 2}` : `${end.x} ${end.y}`}`;
  });
  const thickness = 1.2 + 7 * Math.sqrt((bytes ?? 0) / heaviest);
  return svg(
    "g",
    { class: "edge" },
    svg("title", {}, bytes ? size(bytes) : "no data"),
    svg("path", {
      d: `M${points[0].x} ${points[0].y}${bends.join("")}`,
      "stroke-width": thickness,
      "marker-end": "url(#arrow)",
    }),
    hasLabel && Boolean(bytes) && svg("text", { x, y: y - 5 - thickness / 2 }, size(bytes)),
  );
}

/** @param {GraphStep[]} box @param {ReturnType<Graph["node"]>} placed @param {(node: string) => number} hue */
function drawBox(box, { x, y, width, height }, hue) {
  const [title, subtitle] = captions(box);
  if (!title) return svg("circle", { cx: x, cy: y, r: 5 });
  const all = box.flatMap((step) => step.nodes).sort();
  const shares = [...groupBy(all, String)];
  const stripes = shares.map(([node, { length }]) => {
    const [left, part] = [all.indexOf(node), length].map(
      (count) => (count / all.length) * (width - 16),
    );
    return svg("rect", {
      class: "hued",
      "--hue": hue(node),
      x: 8 + left,
      y: height - 9,
      width: part,
      height: 4,
    });
  });
  const row = (/** @type {GraphStep} */ step) => [
    step.step,
    step.kind,
    step.target,
    step.nodes.join(", "),
  ];
  const onclick = () =>
    dialog(title, () => [table(["Step", "Kind", "Calls", "Nodes"], box.map(row))]);
  const onkeyup = (/** @type {KeyboardEvent} */ event) => event.key === " " && onclick();
  const onkeydown = (/** @type {KeyboardEvent} */ event) => {
    if (["Enter", " "].includes(event.key)) event.preventDefault();
    if (event.key === "Enter") onclick();
  };
  const acts = subtitle
    ? { tabindex: 0, role: "button", "data-key": box[0].step, onclick, onkeydown, onkeyup }
    : null;
  const tint = shares.length === 1 ? hue(all[0]) : null;
  return svg(
    "g",
    {
      class: tint === null ? "box" : "box tinted",
      "--hue": tint,
      transform: `translate(${x - width / 2} ${y - height / 2})`,
      ...acts,
    },
    svg("rect", { class: "frame", width, height, rx: subtitle ? 7 : 15 }),
    stripes,
    svg("text", { x: width / 2, y: subtitle ? 21 : 19 }, clip(title, MOST_CHARACTERS)),
    subtitle &&
      svg("text", { class: "quiet", x: width / 2, y: 37 }, clip(subtitle, MOST_CHARACTERS)),
  );
}
