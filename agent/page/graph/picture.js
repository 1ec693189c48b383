// A workflow's graph, to zoom, search and open.

import { count, finder } from "../format.js";
import { Dialog, useDialog } from "../ui/dialog.js";
import { button, heading, nodeName, notice, searchBox, table } from "../ui/parts.js";
import { useLayoutEffect, useMemo, useRef, useState } from "../vendor/hooks.js";
import { h } from "../vendor/preact.js";
import { captions, draw, isStep, place } from "./draw.js";
import { fold } from "./fold.js";

/** Below this the text cannot be read, so the picture scrolls instead. */
const LEAST_FITTED_SCALE = 0.7;
const MOST_FITTED_SCALE = 1.15;
/** Above and below the picture, in pixels. */
const MARGINS = 25;
/** A graph with more steps than this can be searched. */
const MOST_UNSEARCHED_STEPS = 15;

/**
 * It is made anew for each version, so new figures move nothing.
 * @param {{graph: WorkflowGraph}} props
 */
export function Picture({ graph }) {
  const [dialog, open] = useDialog();
  const [search, setSearch] = useState("");
  const canvas = useRef(/** @type {HTMLElement | null} */ (null));
  const { boxes, edges, hiddenEdges, isRough } = useMemo(() => {
    const folded = fold(graph);
    return { ...folded, boxes: folded.boxes.map((box) => box.map((at) => graph.steps[at])) };
  }, [graph]);
  const placed = useMemo(() => place(boxes, edges), []);
  const { zoom, fittingScale, centre } = camera(canvas, placed);

  const isMatch = matcher(search);
  const found = search.trim() ? [...boxes.keys()].filter((at) => boxes[at].some(isMatch)) : null;
  useLayoutEffect(() => zoom(() => Math.max(fittingScale(), LEAST_FITTED_SCALE)), []);
  // The first box is the input. A tall graph's top left corner would be empty.
  useLayoutEffect(() => centre(found?.[0] ?? 0), [found?.[0]]);

  const steps = graph.steps.filter(isStep);
  const notes = [
    edges.some(({ bytes }) => bytes !== null) && "Edges show the average size of a value",
    edges.some((edge) => edge.only_reads) && "Dashed ones only bring a value into a block",
    boxes.length < graph.steps.length && `${count(steps.length, "step")}; similar ones share a box`,
    isRough && "An edge may join only some of a box's steps",
    hiddenEdges > 0 && `${count(hiddenEdges, "long edge")} not drawn`,
    found && `${steps.filter(isMatch).length} found`,
  ];
  const nodes = [...new Set(steps.flatMap((step) => step.nodes))].sort();
  return h(
    "section",
    { class: "card graph" },
    heading(
      h(
        "p",
        { class: "legend" },
        nodes.map(nodeName),
        notes.map((note) => note && h("span", {}, note)),
      ),
      steps.length > MOST_UNSEARCHED_STEPS &&
        searchBox("find-box", "Find a step", search, setSearch),
      button("−", () => zoom((scale) => scale * 0.8), {
        class: "repeats",
        "aria-label": "Zoom out",
      }),
      button("+", () => zoom((scale) => scale * 1.25), {
        class: "repeats",
        "aria-label": "Zoom in",
      }),
      button("Fit", () => zoom(fittingScale)),
    ),
    h(
      "div",
      {
        ref: canvas,
        class: "canvas",
        tabindex: 0,
        role: "group",
        "aria-label": "The workflow's graph",
      },
      draw(boxes, edges, placed, found, (box) =>
        open(BoxDialog, { box, search: box.some(isMatch) ? search : "" }),
      ),
    ),
    dialog,
  );
}

/** @param {string} search */
function matcher(search) {
  const matches = finder(search);
  return (/** @type {GraphStep} */ step) => isStep(step) && matches(step.step, step.target);
}

/**
 * Zooms and scrolls the canvas.
 * @param {{current: HTMLElement | null}} ref @param {import("../vendor/dagre.js").Graph} placed
 */
function camera(ref, placed) {
  const canvas = () => /** @type {HTMLElement} */ (ref.current);
  const scale = () => Number(canvas().style.getPropertyValue("--scale") || 1);
  /**
   * Scrolls this point of the graph to the middle.
   * @param {number} x @param {number} y
   */
  const look = (x, y) =>
    canvas().scrollTo(
      x * scale() - canvas().clientWidth / 2,
      y * scale() - canvas().clientHeight / 2,
    );
  return {
    fittingScale() {
      const { width, height } = placed.graph();
      const room = parseFloat(getComputedStyle(canvas()).maxHeight) - MARGINS;
      return Math.min(MOST_FITTED_SCALE, canvas().clientWidth / width, room / height);
    },
    centre: (/** @type {number} */ box) => look(placed.node(`${box}`).x, placed.node(`${box}`).y),
    zoom(/** @type {(scale: number) => number} */ change) {
      const { scrollLeft, scrollTop, clientWidth, clientHeight, style } = canvas();
      const [x, y] = [
        (scrollLeft + clientWidth / 2) / scale(),
        (scrollTop + clientHeight / 2) / scale(),
      ];
      style.setProperty("--scale", `${Math.min(Math.max(change(scale()), 0.02), 4)}`);
      look(x, y);
    },
  };
}

/**
 * Lists the steps of a box.
 * @param {{box: GraphStep[], search: string, onClose: () => void}} props
 */
function BoxDialog({ box, search: given, onClose }) {
  const [search, setSearch] = useState(given);
  const row = (
    /** @type {GraphStep} */ { step, kind, target, nodes },
    /** @type {number} */ at,
  ) => ({
    key: `${at}`,
    cells: [step, kind, target, nodes.map(nodeName)],
  });
  const rows = box.filter(matcher(search)).map(row);
  return h(
    Dialog,
    { title: captions(box)[0], onClose },
    box.length > 1 && h("p", {}, searchBox("find-in-box", "Find a step", search, setSearch)),
    rows.length ? table(["Step", "Kind", "Calls", "Nodes"], rows) : notice("No step matches."),
  );
}
