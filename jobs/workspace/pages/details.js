// The Case tab: findings, measurements, masks, lesions, vessel links and saved versions.

import { casePath, post } from "./api.js";
import { poll } from "./cohort.js";
import { $, card, chip, counted, el, fill, folded, pairs, rgb, shown, tiles } from "./dom.js";
import { act, edit, suggest } from "./editing.js";
import { closeUp } from "./planes.js";
import { hasResult, isBusy, on, state, tell, voxelOf } from "./state.js";

const fileOf = (file) => casePath(state.case.name, `/files/${encodeURIComponent(file)}`);
const canEdit = () => state.case.structures.some((own) => own.is_editable);
const small = (text, onclick, more) => canEdit() && el("button.small", { onclick, ...more }, text);

export function showLesion(number) {
  const lesion = state.case.lesions?.find((own) => own.lesion === number);
  if (!lesion) return;
  state.marks = [lesion.axial_diameter_ends, lesion.short_axis_ends].filter(Boolean).map((ends) => ends.map(voxelOf));
  closeUp(lesion.voxel, 120 + 2 * lesion.diameter_mm);
  for (const own of $("case-panel").querySelectorAll("[data-lesion]")) own.ariaCurrent = +own.dataset.lesion === number;
}

function lesionCard(lesion) {
  const distances = ["portal", "hepatic", "vessel"].filter((name) => typeof lesion[`${name}_distance_mm`] === "number");
  const facts = [`${shown(lesion.diameter_mm, 1)} mm across`, typeof lesion.mean_hu === "number" && `${shown(lesion.mean_hu, 0)} HU`];
  const made = card(() => showLesion(lesion.lesion),
    lesion.picture && el("img", { src: `${fileOf(lesion.picture)}?${state.case.seal}`, loading: "lazy", alt: "" }),
    el("div", {}, el("b", {}, `Lesion ${lesion.lesion}`), ` · ${shown(lesion.volume_ml)} mL`,
      el("small", {}, facts.filter(Boolean).join(" · ")),
      el("small", {}, distances.map((name) => [name, shown(lesion[`${name}_distance_mm`], 1), "mm"].join("\u00a0")).join(" · ")),
      lesion.review && el("small", {}, `⚠ ${lesion.review}`)),
    small("Delete", () => suggest([{ op: "delete_lesion", lesion: lesion.lesion }]), { ariaLabel: `Delete lesion ${lesion.lesion}` }));
  made.dataset.lesion = lesion.lesion;
  return made;
}

function linkCard(link) {
  const decided = state.case.draft.links.find((own) => own.vessel === link.vessel && `${own.start} ${own.stop}` === `${link.start} ${link.stop}`);
  const decide = (text, accept, kind) => {
    const button = small(text, () => edit({ op: "link", link: link.link, accept }), { ariaPressed: decided?.accept === accept });
    if (button) button.classList.add(kind);
    return button;
  };
  const show = () => {
    state.marks = [[link.start, link.stop]];
    closeUp(link.start, 60);
  };
  return card(show, el("div", {}, el("b", {}, link.vessel), ` · gap ${shown(link.gap_mm, 1)} mm`, el("small", {}, link.accepted ? "joined" : link.reason)),
    decide("Accept", true, "good"), link.is_by_rule && decide("Reject", false, "bad"));
}

function maskSwitch({ name, colour }) {
  const swatch = el("span.swatch"), toggle = () => {
    state.hidden.delete(name) || state.hidden.add(name);
    tell("masks");
  };
  swatch.style.background = rgb(colour);
  return el("label.row", {}, el("input", { type: "checkbox", checked: !state.hidden.has(name), onchange: toggle }), swatch, name);
}

function versions({ versions: saved, saved_version, draft }) {
  const row = ({ number, time, note }) => card(() => {},
    el("div", {}, el("b", {}, number ? `Version ${number}` : "As delivered"), time && el("small", {}, new Date(time).toLocaleString()), el("small", {}, note)),
    number === saved_version ? chip("current", "good") : small("Go back", () => edit({ op: "restore", version: number })));
  return [
    draft.steps.length > 0 && [el("h3", {}, "Unsaved edits"),
      el("p.row", {}, el("span.spring.dim", {}, [...new Set(draft.steps)].join("; ")), small("Discard", () => act("discard")))],
    saved.length > 0 && [el("h3", {}, "Saved versions"), [...saved.toReversed(), { number: 0 }].map(row)],
  ];
}

/** Figures are only ever those of saved masks. They are greyed while a newer save is being measured. */
function measurements(own) {
  const { columns, lesions, links, counts } = own, [made, open] = [true, false].map((kind) => links.filter((link) => link.accepted === kind));
  const part = (listed, all) => listed.length < all && el("p.dim", {}, `The first ${listed.length} of ${all.toLocaleString("en")} are shown.`);
  return el(own.saved_version > own.measured_version ? "div.stale" : "div", { id: "measurements" },
    tiles([["Liver", columns.liver_ml, "mL", 0], ["Tumour", columns.tumor_ml, "mL"], ["Lesions", columns.lesions, ""]]),
    folded("all", "All measurements", pairs(columns)),
    lesions.length > 0 && [el("h3", {}, "Lesions"), lesions.map(lesionCard), part(lesions, counts.lesions)],
    links.length > 0 && [el("h3", {}, "Vessel links"), made.map(linkCard),
      open.length > 0 && folded("gaps", `${counted(open.length, "gap")} left open`, open.map(linkCard)), part(links, counts.links)]);
}

let drawn = "";

function draw() {
  const own = state.case, problem = state.status.problems[own?.name];
  const isStuck = own?.saved_version > own?.measured_version && !isBusy("Measuring");
  if (drawn === (drawn = JSON.stringify([own, problem, isStuck, [...state.hidden]]))) return;
  const retry = async () => {
    await post(casePath(own.name, "/measure"));
    await poll();
  };
  fill($("case-panel"), own && [
    problem && el("p.problem", {}, problem),
    isStuck && el("p.row", {}, el("span.spring", {}, "Your edits are saved, and have not been measured."), small("Measure", retry)),
    hasResult() && own.reason && el("p.problem", {}, `${own.reason}. ${own.remedy}`),
    own.review.map((finding) => el("p.warning", {}, finding)),
    hasResult() && [
      own.structures.length > 0 && [el("h3", {}, "Masks"), el("div.row.wrap", {}, own.structures.map(maskSwitch))],
      measurements(own), versions(own),
      own.files.length > 0 && folded("files", "Files", own.files.map((file) => el("div", {}, el("a", { href: fileOf(file), target: "_blank" }, file)))),
    ],
    own.notes.length > 0 && folded("notes", counted(own.notes.length, "note"), own.notes.map((note) => el("p.dim", {}, note))),
  ]);
}

on("case draft status masks", draw);
