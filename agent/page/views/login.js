import { explain, path, Refusal, token } from "../api.js";
import { h } from "../dom.js";

/** @param {HTMLElement} main @param {() => void} enter */
export function login(main, enter) {
  const field = h("input", {
    id: "token",
    type: "password",
    required: true,
    pattern: "[ -~]+",
    autocomplete: "off",
  });
  const problem = h("p", { class: "bad", role: "alert" });
  const onsubmit = async (/** @type {Event} */ event) => {
    event.preventDefault();
    const text = field.value.trim();
    try {
      const headers = { Authorization: `Bearer ${text}` };
      const answer = await fetch(path`workflows`, { headers });
      if (answer.status === 401) throw new Refusal(401, "This cluster does not know that token.");
      token.set(text);
      enter();
    } catch (error) {
      problem.textContent = explain(error);
    }
  };
  const help = [
    "Get one with ",
    h("code", {}, "levada token create --role read"),
    ". Starting runs here takes the role admin.",
  ];
  main.append(
    h(
      "form",
      { class: "card login", onsubmit },
      h("h1", {}, "Log in"),
      h("label", {}, "Token", field),
      h("p", { class: "quiet" }, help),
      problem,
      h("button", { class: "primary" }, "Log in"),
    ),
  );
  field.focus();
}
