"use strict";
const plan = JSON.parse(document.getElementById("plan").textContent);
const { standing, surfaces, sequence } = plan;
const main = document.querySelector("main");

// Strings become text nodes, so nothing from the data is ever parsed as HTML.
function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter((child) => child != null));
  return node;
}

const number = (value, digits = 0) => value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
const ml = (value, percent) => (value == null ? "unchecked" : `${number(value)} mL${percent == null ? "" : ` (${number(percent, 1)}%)`}`);
const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}${text.endsWith(".") ? "" : "."}`;
const note = (text, className = "") => make("p", { className }, text);
const address = (file) => ["..", "cases", `${plan.case}.ome.zarr`, "review", file].map((part) => encodeURIComponent(part.toWellFormed())).join("/");
const picture = (file, alt) => make("a", { href: address(file), target: "_blank" }, make("img", { src: address(file), alt }));
const section = (id, title, ...content) => main.append(make("section", { id }, title && make("h2", {}, title), ...content));

// Commands name folders by where this page was opened from, so that they work in any directory.
function folder(relative) {
  if (location.protocol !== "file:") return relative ? `OUT/${relative}` : "OUT";
  const path = new URL(`../${relative.split("/").map(encodeURIComponent).join("/")}`, location.href).pathname;
  return decodeURIComponent(path).replace(/\/$/, "").replace(/^\/(?=[A-Z]:)/i, "");
}

function command(words) {
  const text = words.map((word) => (/^[\w./:=+-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(" ");
  const copy = make("button", { onclick: () => navigator.clipboard.writeText(text).then(() => (copy.textContent = "Copied"), () => {}) }, "Copy");
  return make("div", { className: "command" }, make("code", {}, text), copy);
}

function forCase(name, ...options) {
  const paths = [folder(""), plan.case];
  return command(["ctprep", name, ...(plan.case.startsWith("-") ? [...options, "--", ...paths] : [...paths, ...options])]);
}

function nextSteps({ surface, admissible }) {
  const again = command(["ctprep", "plan", plan.source === null ? "MEASURED" : folder(plan.source), folder(""), ...plan.options]);
  const file = folder(`edits/${plan.case}/surface.csv`);
  const edit = surfaces.some((row) => row.surface === "edited")
    ? [note(`To change the edited surface, change the heights in ${file}, and then:`), again]
    : [note(`To change ${surface}, write its control points to a file:`), forCase("edit", "--surface", surface)];
  if (standing.is_edit_unchecked) return [note(standing.problem ? "Put that right, and then:" : `Finish ${file}, and have it checked:`), again];
  if (standing.is_confirmed && surface === standing.selected) {
    if (sequence) return [note(`Nothing is left to do for ${surface}.`), ...edit];
    return standing.is_final ? edit : [note("To order its cuts:"), forCase("sequence")];
  }
  const confirm = forCase("confirm", "--surface", surface, ...(admissible === "yes" ? [] : ["--force"]));
  if (admissible === "yes") return [note(`To confirm ${surface}${standing.is_confirmed ? ` in place of ${standing.selected}` : ""}:`), confirm, ...edit];
  return [...edit, note(`To confirm ${surface} although it is not admissible:`), confirm];
}

function summary() {
  if (standing.is_confirmed) return `The ${standing.selected} surface is confirmed${sequence ? ", and its cuts are ordered" : `, but ${standing.refusal}`}.`;
  return standing.refusal.startsWith("no surface") ? "No surface is confirmed." : `No surface is confirmed: ${standing.refusal}.`;
}

function comparison(rows, head) {
  const cells = (tag, content) => surfaces.map((row) => make(tag, { surface: row.surface }, content(row)));
  const body = rows.map(([title, content]) => make("tr", {}, make("th", { scope: "row" }, title), cells("td", content)));
  return make("table", { className: "compared" }, make("thead", {}, make("tr", {}, make("td", {}), cells("th", head))), make("tbody", {}, body));
}

function cutsOf(row) {
  const cuts = plan.cuts.filter((cut) => cut.surface === row.surface);
  const one = (cut, n) => make("div", {}, `${n + 1}: ${cut.lesions ? `lesion ${cut.lesions.replaceAll(" ", ", ")}` : "no lesion"}; ${ml(cut.resected_ml)}`);
  return cuts.length > 1 ? make("details", {}, make("summary", {}, `${cuts.length}`), cuts.map(one)) : "1";
}

const verdict = (row) => make("b", { className: row.admissible === "yes" ? "" : "alert" }, row.admissible === "yes" ? "Admissible" : "Not admissible");
const remarks = (row) => row.review.split("; ").filter((remark) => remark && !remark.startsWith("blood supply")).map((remark) => make("div", {}, sentence(remark)));
const FIGURES = [
  ["Verdict", (row) => [verdict(row), row.confirmed === "yes" ? ", confirmed" : null]],
  ["To review", remarks],
  ["Functional remnant", (row) => make("b", {}, ml(row.functional_remnant_ml, row.functional_remnant_percent))],
  ["Remnant", (row) => ml(row.remnant_ml, row.remnant_percent)],
  ["… with inflow", (row) => ml(row.perfused_remnant_ml)],
  ["… with outflow", (row) => ml(row.drained_remnant_ml)],
  ["Removed", (row) => ml(row.resected_ml)],
  ["Margin", (row) => `${number(row.margin_mm, 2)} mm`],
  ["Cuts", cutsOf],
  ["Area cut", (row) => `${number(row.area_cm2)} cm²${row.vessel_exposure_cm2 == null ? "" : `, ${number(row.vessel_exposure_cm2)} beside vessels`}`],
];

const radios = new Map();
const next = make("div", {});
const scene = make("iframe", { title: "3-D scene" });
const wholeScene = make("a", { target: "_blank" }, "Open the scene by itself");

function show(name, isFromScene = false) {
  radios.get(name).checked = true;
  for (const cell of document.querySelectorAll(".compared th, .compared td")) cell.classList.toggle("shown", cell.surface === name);
  next.replaceChildren(...nextSteps(surfaces.find((row) => row.surface === name)));
  wholeScene.href = `${address("scene.html")}#${name}${sequence ? "" : `/${plan.path}`}`;
  if (!isFromScene) scene.contentWindow?.location.replace(wholeScene.href);
}

function chooser({ surface }) {
  radios.set(surface, make("input", { type: "radio", name: "surface", onchange: () => show(surface) }));
  return make("label", {}, radios.get(surface), ` ${surface}`);
}

function swatch([name, colour]) {
  const box = make("span", { className: "swatch" });
  box.style.background = `rgb(${colour.map(Number)})`;
  return make("div", {}, box, name);
}

document.title = `${plan.case} · ctprep plan`;
main.append(make("a", { href: "../report.html" }, "All cases"), make("h1", {}, plan.case), make("p", { id: "standing" }, summary()));
if (standing.problem) main.append(note(standing.problem, "alert"));
else if (standing.is_edit_unchecked) main.append(note("The edit has changed since it was checked. This page shows the plan from before.", "alert"));
main.append(
  note(sentence(`blood supply ${surfaces[0].supply}`), surfaces[0].supply === "checked" ? "" : "alert"),
  note(`The rules are a margin of ${plan.rules.margin_mm} mm and a remnant of ${plan.rules.min_remnant_percent}%. Engineering measurements, not clinical advice.`, "faint"),
);
section("surfaces", null, comparison(FIGURES, chooser));
section("next", "Next", next);
if (sequence) {
  const cost = (prefix) => `${number(sequence[`${prefix}minutes`], 1)} min${sequence.blood_ml == null ? "" : ` and ${ml(sequence[`${prefix}blood_ml`])} of blood`}`;
  const figures = `${number(sequence.cells)} cells take a simulated ${cost("")}; in serpentine order, ${cost("serpentine_")}. `;
  const steps = make("a", { href: address("sequence.csv") }, "sequence.csv");
  section("sequence", `Cutting order of ${standing.selected}`, make("p", {}, figures, steps), sequence.blood_note ? note(sentence(sequence.blood_note)) : null);
}
// The scene of an earlier release has one verdict for all surfaces, so it is only linked.
section("scene", "Scene", plan.cuts.length ? scene : null, make("p", {}, wholeScene));
if (surfaces.every((row) => plan.files.includes(`${row.surface}.jpg`))) {
  const pictures = [[plan.key.map(swatch), (row) => picture(`${row.surface}.jpg`, `The cuts of ${row.surface}`)]];
  section("slices", "The cuts on the scan", comparison(pictures, (row) => [make("b", {}, row.surface), ": ", verdict(row)]));
}
const territories = plan.files.filter((file) => file.endsWith("_territories.jpg")).map((file) => [file, `${file.split("_")[0]} territories`]);
if (territories.length) {
  const figures = territories.map(([file, title]) => make("figure", {}, make("figcaption", {}, title), picture(file, title)));
  section("territories", "Territories", note("Each main branch has a colour of its own.", "faint"), make("div", { className: "figures" }, figures));
}
if (plan.fragments.length) {
  const centre = (row) => [..."lps"].map((axis) => number(row[`centre_${axis}_mm`])).join(", ");
  const line = (tag, cells) => make("tr", {}, cells.map((cell) => make(tag, {}, cell)));
  const rows = plan.fragments.map((row) => line("td", [`${row.voxels}`, number(row.volume_ml, 3), centre(row), row.reason, row.left_by || "none"]));
  const table = make("table", {}, line("th", ["Voxels", "mL", "Centre, LPS mm", "Why", "Left by"]), rows);
  section("fragments", "Tumour fragments", note("These pieces of the tumour mask do not drive the plan. Check that none is a real lesion."), table);
}
addEventListener("message", ({ source, data }) => source === scene.contentWindow && radios.has(data?.variant) && show(data.variant, true));
show(standing.selected);
