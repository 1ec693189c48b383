// Who is logged in, and whether the agent still answers.

import { explain, get, NoAnswer, path } from "./api.js";
import { clock } from "./format.js";
import { refresh, useLive } from "./live.js";
import { button, notice } from "./ui/parts.js";
import { useContext, useEffect, useMemo, useState } from "./vendor/hooks.js";
import { createContext, h } from "./vendor/preact.js";

const HEARTBEAT_PAUSE_MS = 2000;
const HEARTBEAT_TIMEOUT_MS = 5000;

/** The roles that can use the page, and those of them that can change things. */
export const READERS = ["admin", "deploy", "read"];
const OPERATORS = ["admin", "deploy"];

/** `silence` is a sentence while the agent does not answer, and otherwise null. */
const Current = createContext({ mayAct: false, silence: /** @type {string | null} */ (null) });

export const useSession = () => useContext(Current);

/**
 * Shows its children once the token's role is known.
 * @param {{children: Child}} props
 */
export function Session({ children }) {
  /** @type {Live<Token>} */
  const {
    data: own,
    at,
    error,
  } = useLive((signal) => get(path`token`, signal, HEARTBEAT_TIMEOUT_MS), [], {
    pauseMs: HEARTBEAT_PAUSE_MS,
  });
  const [gap, setGap] = useState(/** @type {string | null} */ (null));
  const silentSince = error ? at : 0;
  useEffect(() => {
    if (!silentSince) return;
    setGap(null);
    return () => {
      setGap(`The agent did not answer from ${clock(silentSince)} to ${clock(Date.now())}.`);
      refresh();
    };
  }, [silentSince]);

  const age = at ? ` What you see is from ${clock(at)} or earlier.` : "";
  const silence = error ? `${explain(error)}${age} The page keeps trying.` : null;
  const mayAct = OPERATORS.includes(own?.role ?? "");
  const value = useMemo(() => ({ mayAct, silence }), [mayAct, silence]);
  return h(
    Current.Provider,
    { value },
    silence && h("p", { id: "trouble", class: "notice bad", role: "alert" }, silence),
    gap &&
      h(
        "p",
        { id: "gap", class: "notice warn", role: "status" },
        gap,
        button("Dismiss", () => setGap(null), { class: "plain" }),
      ),
    h("main", { tabindex: -1, class: silence && "stale" }, own && children),
  );
}

/**
 * Says that a part of a view is still loading, or why it is missing or old.
 * @param {{of: Live<unknown>}} props
 */
export function LoadState({ of: { data, at, error } }) {
  const { silence } = useSession();
  if (!error) return data === null && h("p", { class: "quiet loading" }, "Loading…");
  // The banner says that already.
  if (silence && error instanceof NoAnswer) return null;
  return notice(
    explain(error) + (data === null ? "" : ` This is how it was at ${clock(at)}.`),
    "bad",
  );
}
