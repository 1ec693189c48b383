import { useSession } from "../session.js";
import { useLayoutEffect, useRef, useState } from "../vendor/hooks.js";
import { h } from "../vendor/preact.js";
import { button, heading, notice } from "./parts.js";

/**
 * A modal dialog, which is open for as long as it is drawn.
 * @param {{title: string, onClose: () => void, isWide?: boolean, children: Child}} props
 */
export function Dialog({ title, onClose, isWide, children }) {
  const ref = useRef(/** @type {HTMLDialogElement | null} */ (null));
  const { silence } = useSession();
  useLayoutEffect(() => {
    const box = ref.current;
    box?.showModal();
    box?.addEventListener("close", onClose);
    return () => {
      box?.removeEventListener("close", onClose);
      // Closing gives the focus back.
      box?.close();
    };
  }, []);
  return h(
    "dialog",
    { ref, class: isWide && "wide", "aria-label": title },
    heading(h("h2", {}, title), button("Close", onClose)),
    silence && notice(silence, "bad"),
    children,
  );
}

/**
 * Gives a component one dialog, which goes when the component does. It returns what to draw, and a
 * function that opens a dialog. The dialog keeps the props that it was opened with.
 * @returns {[Child, Opener]}
 */
export function useDialog() {
  const [dialog, setDialog] = useState(/** @type {Child} */ (null));
  const opened = useRef(0);
  /** @type {Opener} */
  const open = (component, props) => {
    const onClose = () => setDialog((now) => (now === made ? null : now));
    /** @type {Child} */
    const made = h(
      component,
      /** @type {any} */ ({ ...props, onClose, key: (opened.current += 1) }),
    );
    setDialog(made);
  };
  return [dialog, open];
}

/** @typedef {<P>(component: (props: P) => Child, props: Omit<P, "onClose" | "children">) => void} Opener */
