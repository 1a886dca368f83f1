// Building the page. Text always goes in as text, never as markup.

export const $ = (id) => document.getElementById(id);

/** An element, as in el("button.small", {onclick}, "Go"). Children that are null, false or "" are left out. */
export function el(tag, properties, ...children) {
  const [name, ...classes] = tag.split("."), made = document.createElement(name);
  made.classList.add(...classes);
  return fill(Object.assign(made, properties), ...children);
}

export function fill(parent, ...children) {
  parent.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return parent;
}

export const chip = (text, kind) => el(kind ? `span.chip.${kind}` : "span.chip", {}, text);
export const counted = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
export const words = (key) => key.replaceAll("_", " ").replace(/\bml\b/, "mL").replace(/\bhu\b/, "HU");
export const rgb = (colour, alpha = 1) => `rgb(${colour.join(" ")} / ${alpha})`;

export function shown(value, digits) {
  if (value === null || value === undefined || value === "") return "–";
  if (Array.isArray(value)) return value.map((own) => shown(own)).join(", ");
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value !== "number") return typeof value === "object" ? JSON.stringify(value) : value;
  const size = Math.abs(value);
  return value.toLocaleString("en", { maximumFractionDigits: digits ?? (size < 1 ? 3 : size < 100 ? 2 : 1) });
}

export const pairs = (values) =>
  el("dl", {}, Object.entries(values).map(([key, value]) => [el("dt", {}, words(key)), el("dd", {}, shown(value))]));

/** Large figures, each as [label, value, unit, digits]. Those without a value are left out. */
export const tiles = (figures) =>
  el("div.tiles", {}, figures.filter((own) => own[1] !== undefined && own[1] !== null)
    .map(([label, value, unit, digits]) => el("div", {}, el("b", {}, `${shown(value, digits)} ${unit}`.trim()), label)));

/** A row that can be chosen by mouse or keyboard. A button inside it does only its own work. */
export function card(choose, ...children) {
  const made = el("div.card", { tabIndex: 0 }, children);
  made.onclick = (event) => event.target.closest("button") || choose();
  made.onkeydown = (event) => event.key === "Enter" && event.target === made && choose();
  return made;
}

const opened = new Set();

/** A part that unfolds, and stays as it was when its panel is built again. */
export function folded(key, title, ...children) {
  const made = el("details", { open: opened.has(key) }, el("summary", {}, title), children);
  made.ontoggle = () => (made.open ? opened.add(key) : opened.delete(key));
  return made;
}

let toastTimer;

export function toast(message) {
  Object.assign($("toast"), { textContent: message, hidden: false, onclick: () => ($("toast").hidden = true) });
  clearTimeout(toastTimer);
  toastTimer = setTimeout($("toast").onclick, 4000 + 60 * message.length);
}
