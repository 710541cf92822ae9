// Light or dark: as the system has it, until the user picks the other.
import { stored } from "./storage.js";

const choice = stored("localStorage", "theme");
const system = matchMedia("(prefers-color-scheme: dark)");

/** Sends "change". */
export const themeChanges = new EventTarget();

export function isDark() {
  return choice.get() ? choice.get() === "dark" : system.matches;
}

/** @param {HTMLElement} button */
export function offerThemes(button) {
  const apply = () => {
    document.documentElement.style.colorScheme = choice.get();
    button.textContent = isDark() ? "Light" : "Dark";
    button.setAttribute("aria-label", `${button.textContent} theme`);
    themeChanges.dispatchEvent(new Event("change"));
  };
  button.addEventListener("click", () => {
    const dark = !isDark();
    choice.set(dark === system.matches ? "" : dark ? "dark" : "light");
    apply();
  });
  system.addEventListener("change", apply);
  apply();
}
