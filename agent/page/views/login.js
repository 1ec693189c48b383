import { explain, path, send, statusOf, token } from "../api.js";
import { READERS } from "../session.js";
import { code, notice, quiet } from "../ui/parts.js";
import { useLayoutEffect, useRef, useState } from "../vendor/hooks.js";
import { h } from "../vendor/preact.js";

const REFUSED =
  "You were logged out, because the cluster no longer accepts your token. It has expired or was revoked.";

/** @param {{wasRefused: boolean, onEnter: () => void}} props */
export function Login({ wasRefused, onEnter }) {
  const ref = useRef(/** @type {HTMLInputElement | null} */ (null));
  const [problem, setProblem] = useState("");
  useLayoutEffect(() => ref.current?.focus(), []);
  const onSubmit = async (/** @type {Event} */ event) => {
    event.preventDefault();
    const secret = ref.current?.value.trim() ?? "";
    try {
      /** @type {Token} */
      const { role } = await (await send(path`token`, {}, secret)).json();
      if (!READERS.includes(role))
        return setProblem(`A token of the role “${role}” cannot read workflows and runs.`);
      token.set(secret);
      onEnter();
    } catch (error) {
      setProblem(
        statusOf(error) === 401 ? "This cluster does not know that token." : explain(error),
      );
    }
  };
  return h(
    "form",
    { class: "card login", onSubmit },
    h("h1", {}, "Log in"),
    wasRefused && notice(REFUSED, "warn"),
    h(
      "label",
      {},
      "Token",
      h("input", {
        ref,
        id: "token",
        type: "password",
        required: true,
        pattern: "[ -~]+",
        autocomplete: "off",
      }),
    ),
    quiet(
      "Get one with ",
      code("levada token create --role read"),
      ". To start, cancel and mend runs too, take the role ",
      code("deploy"),
      ".",
    ),
    problem && h("p", { class: "notice bad", role: "alert" }, problem),
    h("button", { class: "primary" }, "Log in"),
  );
}
