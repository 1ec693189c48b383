import { get, path } from "../api.js";
import { useLoaded } from "../live.js";
import { LoadState } from "../session.js";
import { button, quiet } from "../ui/parts.js";
import { useMemo, useState } from "../vendor/hooks.js";
import { h } from "../vendor/preact.js";
import { Action } from "./action.js";
import { drawField, fieldsOf, fitsForm, readFiles, textOf, valuesOf } from "./form.js";
import { earlierTry, postOnce } from "./once.js";
import { jsonBox, recall, remember } from "./typed.js";

/**
 * Asks for the input, starts a run and goes to it. `input` is JSON to begin with.
 * @param {{workflow: string, input?: string, onClose: () => void}} props
 */
export function Start({ workflow, input, onClose }) {
  const url = path`workflows/${workflow}/runs`;
  /** @type {Live<WorkflowGraph>} */
  const graph = useLoaded((signal) => get(path`workflows/${workflow}/graph`, signal), []);
  const schema = graph.data?.input_schema;
  const fields = useMemo(() => (schema ? fieldsOf(schema) : []), [schema]);
  const isFile = schema?.format === "binary";
  const warning = useMemo(() => earlierTry(url), []);

  // The input is `text` until a field of the form changes, and then it is `edited`.
  const [text, setText] = useState(input ?? recall(url) ?? "{}");
  const [edited, setEdited] = useState(/** @type {Map<string, string> | null} */ (null));
  const [wantsJson, setWantsJson] = useState(false);
  const [problem, setProblem] = useState("");
  const canBeForm = useMemo(() => fields.length > 0 && fitsForm(fields, text), [fields, text]);
  const values = canBeForm && !wantsJson ? (edited ?? valuesOf(fields, text)) : null;
  const typed = () => (values ? textOf(fields, values) : text);
  const switchView = () => {
    try {
      setText(typed());
      setEdited(null);
      setWantsJson(Boolean(values));
      setProblem("");
    } catch (error) {
      setProblem(/** @type {Error} */ (error).message);
    }
  };

  const act = async (/** @type {HTMLFormElement} */ form) => {
    const [json, files] = [typed(), readFiles(form)];
    if (!isFile) remember(url, json);
    const run = await postOnce(url, isFile ? asBytes(files[0][1]) : { body: asBody(json, files) });
    return { text: `Started run ${run.id}.`, run: run.id };
  };
  const onType = (/** @type {string} */ text) => {
    setWantsJson(true);
    setText(text);
  };
  const draw = (/** @type {import("./form.js").Field} */ field) =>
    drawField(field, values?.get(field.name) ?? "", (value) =>
      setEdited(new Map(values).set(field.name, value)),
    );
  const inputs = isFile
    ? h(
        "label",
        {},
        "The file that is its input",
        h("input", { id: "files", type: "file", required: true }),
      )
    : [
        !values && jsonBox("input", "Input, as JSON", text, onType),
        fields.filter((field) => values || field.isFile).map(draw),
        !fields.length && h(AnyFiles, {}),
      ];
  const aside =
    fields.length > 0 &&
    button(values ? "Edit as JSON" : "Edit in a form", switchView, { disabled: !canBeForm });
  return h(
    Action,
    {
      title: `Start ${workflow}`,
      verb: "Start",
      progress: "Starting…",
      act,
      isReady: graph.data !== null,
      aside,
      onClose,
    },
    warning,
    h(LoadState, { of: graph }),
    schema?.description && quiet(schema.description),
    graph.data && inputs,
    problem && h("p", { class: "notice bad", role: "alert" }, problem),
  );
}

/** Files for a workflow that does not say which it takes. */
function AnyFiles() {
  const [field, setField] = useState("");
  const [number, setNumber] = useState(0);
  const name = number > 1 && !field.endsWith("[]") ? `${field}[]` : field;
  const onChange = (/** @type {any} */ event) => setNumber(event.target.files.length);
  const onInput = (/** @type {any} */ event) => setField(event.target.value);
  return h(
    "div",
    { class: "pair" },
    h(
      "label",
      {},
      "Files, if any",
      h("input", { id: "files", type: "file", multiple: true, "data-part": name, onChange }),
    ),
    h(
      "label",
      {},
      "The input's field for them",
      h("input", {
        id: "field",
        placeholder: "name, or name[] for a list",
        required: number > 0,
        value: field,
        onInput,
      }),
    ),
  );
}

/** @param {File} body */
const asBytes = (body) => ({ body, headers: { "Content-Type": "application/octet-stream" } });

/** @param {string} json @param {[string, File][]} files Each with the name of its part. */
function asBody(json, files) {
  if (!files.length) return json;
  const form = new FormData();
  form.append("input", json.trim() || "{}");
  for (const [name, file] of files) form.append(name, file);
  return form;
}
