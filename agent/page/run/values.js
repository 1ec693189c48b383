// A run's input and output.

import { explain, getText, path, statusOf } from "../api.js";
import { parse, part, plain } from "../json.js";
import { useLoaded } from "../live.js";
import { LoadState } from "../session.js";
import { notice } from "../ui/parts.js";
import { described, Value } from "../ui/value.js";
import { h } from "../vendor/preact.js";

/**
 * Loads the input, or the reason why it was not kept.
 * @param {string} id
 */
export function useInput(id) {
  return useLoaded(async (signal) => {
    try {
      const text = await getText(path`runs/${id}/input?describe=true`, signal);
      return { kept: described(parse(text)), whyNot: "" };
    } catch (error) {
      if (statusOf(error) !== 410) throw error;
      return { kept: null, whyNot: explain(error) };
    }
  }, []);
}

/** @param {{live: ReturnType<typeof useInput>}} props */
export function Input({ live }) {
  if (live.data?.kept) return h(Value, { title: "Input", of: live.data.kept });
  return h(
    "section",
    { id: "input-value" },
    h("h2", {}, "Input"),
    h(LoadState, { of: live }),
    live.data && notice(live.data.whyNot),
  );
}

/** @param {{id: string}} props */
export function Output({ id }) {
  const live = useLoaded(async (signal) => {
    const run = parse(await getText(path`runs/${id}`, signal));
    return {
      value: part(run, "output"),
      blobs: plain(part(run, "blobs")),
      blobsUrl: path`runs/${id}/blobs`,
    };
  }, []);
  if (live.data) return h(Value, { title: "Output", of: live.data });
  return h("section", { id: "output-value" }, h("h2", {}, "Output"), h(LoadState, { of: live }));
}
