import { useLayoutEffect, useState } from "../vendor/hooks.js";
import { button } from "./parts.js";

const DARKNESS = matchMedia("(prefers-color-scheme: dark)");
const wanted = () => localStorage.getItem("theme") ?? (DARKNESS.matches ? "dark" : "light");

/** Switches between light and dark. Until it is pressed, the page follows the system. */
export function ThemeButton() {
  const [theme, setTheme] = useState(wanted);
  useLayoutEffect(() => DARKNESS.addEventListener("change", () => setTheme(wanted())), []);
  useLayoutEffect(() => void (document.documentElement.dataset.theme = theme), [theme]);
  const toggle = () => {
    localStorage.setItem("theme", theme === "dark" ? "light" : "dark");
    setTheme(wanted());
  };
  return button(theme === "dark" ? "Light" : "Dark", toggle, { class: "repeats" });
}
