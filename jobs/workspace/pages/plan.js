// The Plan tab: choosing, editing, saving and confirming a surface, and playing its cutting order.

import { casePath, get, latest, post } from "./api.js";
import { poll } from "./cohort.js";
import { onDrag, showCuts, showOrder, showRegions } from "./cuts.js";
import { $, card, chip, el, fill, folded, pairs, shown, tiles } from "./dom.js";
import { caption, isSlow } from "./scene.js";
import { hasResult, isBusy, on, state, tell } from "./state.js";

const PLAY_SECONDS = 12;
const drafts = new Map(); // by case: the unsaved `cuts`, those `before` and `after` it, and the plan's `stamp`
let plan = null, chosen = "", held = 0, measured = null, isDragging = false, playing = null, decided = null;

const path = (rest = "") => casePath(state.case.name, `/plan${rest}`);
const isShown = () => state.tab === "plan" && plan?.state === "current" && plan.name === state.case?.name;
const draft = () => (drafts.get(plan.name)?.cuts ? drafts.get(plan.name) : null);
const saved = () => plan.surfaces.find((own) => own.surface === chosen);
const cuts = () => draft()?.cuts ?? saved().patches;
const bare = (some) => some.map(({ corners, heights }) => ({ corners, heights }));

/** A plan that has just become void needs no message of its own: the panel is about to say so. */
const unlessVoid = (error) => (error.status === 409 ? null : Promise.reject(error));

const load = latest(async () => {
  if (state.tab !== "plan" || !hasResult()) return draw();
  const { name } = state.case, loaded = { ...(await get(path())), name };
  if (name !== state.case.name || JSON.stringify(loaded) === JSON.stringify(plan)) return draw();
  [plan, chosen, held, measured] = [loaded, loaded.selected, 0, null];
  draw();
});

const measure = latest(async () => {
  if (!isShown()) return;
  const asked = cuts(), own = plan;
  if (measured?.cuts !== asked) {
    const answer = await post(path("/measure"), { cuts: bare(asked) }).catch(unlessVoid);
    if (!answer || own !== plan || !isShown()) return;
    measured = { ...answer, cuts: asked };
    drawFigures();
    drawScene();
  }
  if (isDragging || asked !== cuts()) return;
  showRegions(path(`/regions/${measured.key}`)).catch(unlessVoid);
  showInPlanes(measured.key);
});

function showInPlanes(key) {
  if (state.surface === key) return;
  state.surface = key;
  tell("masks");
}

/** Begin a change that can be undone, and return the cuts as they are. */
function remember() {
  const old = drafts.get(plan.name), now = cuts();
  drafts.set(plan.name, { cuts: now, before: [...(old?.before ?? []), old?.cuts ?? null], after: [], stamp: draft()?.stamp ?? plan.stamp });
  return now;
}

function setHeights(from, height) {
  const heights = from[held].heights.map((row, i) => row.map((old, j) => Math.round(100 * height(old, i, j)) / 100));
  drafts.get(plan.name).cuts = from.with(held, { ...from[held], heights });
}

function changeHeights(height) {
  setHeights(remember(), height);
  draw();
}

function turn(from, to) {
  const own = isShown() && drafts.get(plan.name);
  if (!own || !own[from].length) return;
  own[to].push(own.cuts);
  own.cuts = own[from].pop();
  draw();
}

/** Whether the keys for undo, redo and save are meant for the surface, and not for the masks. */
export const hasEdits = () => Boolean(isShown() && (draft() || (drafts.has(plan.name) && !state.case.draft.steps.length)));
export const undo = () => turn("before", "after");
export const redo = () => turn("after", "before");

async function decide(rest, body) {
  decided = plan.name;
  try {
    await post(path(rest), body);
  } finally {
    await poll();
    await load();
  }
}

export async function save() {
  const own = isShown() && draft(), name = plan?.name;
  if (!own) return;
  try {
    await decide("/save", { cuts: bare(own.cuts), stamp: own.stamp });
    drafts.delete(name);
  } catch (error) {
    own.stamp = plan.stamp ?? own.stamp; // the user has now been told, and is shown the other surface
    throw error;
  } finally {
    draw();
  }
}

function choose(name) {
  if (draft()) {
    remember(); // so that Undo brings it back
    draft().cuts = null;
  }
  [chosen, held] = [name, 0];
  draw();
}

function drawScene() {
  showCuts(isShown() ? cuts() : [], measured, playing ? -1 : held);
  const { farthest_mm } = (isShown() && measured) || {};
  caption.textContent = farthest_mm ? `The cut is red at the tumour, and blue from ${farthest_mm} mm away.` : "";
}

function drawFigures() {
  if (!$("figures")) return;
  const own = measured?.figures ?? (draft() ? null : saved()), flaws = measured?.flaws, isChecked = own?.functional_remnant_ml != null;
  $("figures").ariaBusy = measured?.cuts !== cuts();
  fill($("figures"), own && [
    tiles([["Margin", own.margin_mm, "mm", 2], [isChecked ? "Functional remnant" : "Remnant", own.functional_remnant_ml ?? own.remnant_ml, "mL", 0],
      ["of healthy liver", own.functional_remnant_percent ?? own.remnant_percent, "%", 1]]),
    flaws && (flaws.length ? el("p.problem", {}, `Not admissible: ${flaws.join("; ")}.`) : el("p", {}, chip("admissible", "good"))),
  ]);
  fill($("all-figures"), measured && pairs(measured.figures));
}

function surfaceCard(row) {
  const isEdit = row.surface === "edited", isChecked = row.functional_remnant_percent != null;
  const remnant = isChecked ? `functional remnant ${shown(row.functional_remnant_percent, 1)}` : `remnant ${shown(row.remnant_percent, 1)}`;
  const made = card(() => choose(row.surface),
    el("div", {}, el("b", {}, row.surface), el("small", {}, `margin ${shown(row.margin_mm)} mm`), el("small", {}, `${remnant}%`)),
    row.admissible === "no" && chip("not admissible", "bad"),
    row.confirmed === "yes" ? chip("confirmed", "good") : isEdit ? chip("saved") : chip("candidate", "candidate"));
  return Object.assign(made, { ariaCurrent: row.surface === chosen && !draft() });
}

function heightsEditor() {
  const all = cuts(), lift = (by) => el("button.small", { onclick: () => changeHeights((old) => old + by) }, `${by > 0 ? "Wider" : "Closer"} by 1 mm`);
  const cell = (value, row, column) => el("input", {
    type: "number", step: "any", value, id: `height-${row}-${column}`, ariaLabel: `Height of ${"ABCD"[row]}${column + 1}`,
    onchange: ({ target }) => target.value && changeHeights((old, i, j) => (i === row && j === column ? target.valueAsNumber : old)),
  });
  const holdCut = ({ target }) => {
    held = +target.value;
    draw();
  };
  return [
    el("div.row.wrap", {}, all.length > 1 && el("select", { ariaLabel: "Cut", onchange: holdCut }, all.map((_, n) => el("option", { value: n, selected: n === held }, `Cut ${n + 1}`))), lift(1), lift(-1)),
    folded("heights", "Heights of the control points, in mm", el("div.heights", {}, all[held].heights.map((row, i) => row.map((value, j) => cell(value, i, j))))),
  ];
}

function actions() {
  const own = drafts.get(plan.name), row = saved(), force = row.admissible === "no", isWorking = isBusy("Planning") || isBusy("Saving");
  const confirm = () => decide("/confirm", { surface: chosen, stamp: plan.stamp, force });
  return el("p.row.wrap", {},
    el("span.group", {}, el("button", { onclick: undo, disabled: !own?.before.length, ariaLabel: "Undo surface edit" }, "Undo"),
      el("button", { onclick: redo, disabled: !own?.after.length, ariaLabel: "Redo surface edit" }, "Redo")),
    el("span.spring"),
    draft() ? [chip("unsaved edit", "warn"), el("button.primary", { onclick: save, disabled: isWorking }, "Save surface")]
      : el(force ? "button" : "button.primary", { onclick: confirm, disabled: isWorking || row.confirmed === "yes" }, force ? "Confirm, though not admissible" : "Confirm"));
}

function player({ steps, minutes, blood_ml, blood_note }) {
  const text = el("span.dim"), button = el("button", {}, "Play");
  const slider = el("input.spring", { type: "range", max: steps.length, value: 0, ariaLabel: "Step of the cutting order" });
  const show = () => {
    const step = steps[slider.value - 1];
    showOrder(steps.slice(0, slider.value));
    text.textContent = step ? `Step ${slider.value} of ${steps.length}: ${step.action} · ${shown(step.minutes, 1)} min${step.blood_ml === null ? "" : ` · ${shown(step.blood_ml, 1)} mL`}` : "";
  };
  const stop = () => {
    playing = clearInterval(playing);
    button.textContent = "Play";
    drawScene();
  };
  button.onclick = () => {
    if (playing) return stop();
    const first = +slider.value % steps.length, start = performance.now();
    button.textContent = "Pause";
    playing = setInterval(() => {
      slider.value = first + 1 + ((performance.now() - start) * steps.length) / (1000 * PLAY_SECONDS);
      show();
      if (+slider.value === steps.length) stop();
    }, isSlow ? 250 : 40);
    drawScene();
  };
  slider.oninput = show;
  return [el("h3", {}, "Cutting order"), tiles([["Simulated time", minutes, "min", 1], ["Simulated blood", blood_ml, "mL", 1]]),
    el("div.row", {}, button, slider), el("p", { id: "step" }, text), blood_note && folded("blood", "Why no blood loss is given", el("p.dim", {}, blood_note))];
}

function withoutPlan() {
  const isWorking = isBusy("Planning") || isBusy("Measuring"), isOwn = plan?.name === state.case.name;
  const make = async () => {
    await post(path());
    await poll();
  };
  if (!["liver", "plan"].includes(state.cohort?.job) || !state.cohort.is_changeable) return el("p.dim", {}, "Resections are planned on the results of 'ctprep liver'.");
  return isOwn && [
    plan.state === "void" && decided !== plan.name && el("p.warning", {}, "The masks or the surface have changed. The earlier plan, its confirmation and its cutting order are void."),
    plan.state === "refused" && el("p.problem", {}, `This case cannot be planned. ${plan.reason}`),
    plan.state === "absent" && el("p.dim", {}, "This case has no plan yet."),
    el("p", {}, el("button.primary", { onclick: make, disabled: isWorking }, isWorking ? "Planning…" : "Plan this case")),
  ];
}

function withPlan() {
  const isVoid = plan.was_confirmed && !plan.is_confirmed, isOnConfirmed = plan.is_confirmed && chosen === plan.selected && !draft();
  return [
    isVoid && el("p.warning", {}, `The confirmation and its cutting order are void: ${plan.refusal}.`),
    state.case.draft.steps.length > 0 && el("p.warning", {}, "The masks have unsaved edits, which these figures do not include."),
    el("h3", {}, "Surfaces"), plan.surfaces.map(surfaceCard),
    el("div", { id: "figures" }), !draft() && saved().review && el("p.warning", { id: "plan-review" }, `For review: ${saved().review}.`),
    el("p.dim", {}, `Blood supply ${saved().supply}. Drag a control point in the 3-D view to change the surface.`),
    heightsEditor(), actions(),
    isOnConfirmed && (plan.sequence ? player(plan.sequence) : el("p.warning", {}, `There is no cutting order: ${plan.refusal}.`)),
    folded("figures", "All figures", el("div", { id: "all-figures" })),
    folded("plan files", "Files", plan.files.map((file) => el("div", {}, el("a", { href: path(`/files/${encodeURIComponent(file)}`), target: "_blank" }, file)))),
  ];
}

let drawn = [];

/** Nothing is built again unless it would differ, so that typing and playing go on undisturbed. */
function draw() {
  const problem = state.status.problems[state.case?.name], own = isShown() && drafts.get(plan.name);
  const facts = [state.tab, state.case?.name, state.case?.draft?.steps.length, plan, chosen, held, own?.cuts, own?.before?.length, problem, ...["Planning", "Measuring", "Saving"].map(isBusy)];
  if (isDragging || facts.every((fact, n) => fact === drawn[n])) return;
  drawn = facts;
  playing = clearInterval(playing);
  const focused = document.activeElement.id;
  if (isShown()) held = Math.min(held, cuts().length - 1);
  fill($("plan-panel"), hasResult() && [problem && el("p.problem", {}, problem), isShown() ? withPlan() : withoutPlan()]);
  if (focused) $(focused)?.focus();
  showOrder([]);
  drawScene();
  if (isShown()) {
    drawFigures();
    measure();
  } else {
    showRegions(null);
    showInPlanes("");
  }
}

onDrag((row, column, movesAll) => {
  const from = remember();
  isDragging = true;
  return (millimetres) => {
    setHeights(from, (old, i, j) => (movesAll || (i === row && j === column) ? old + millimetres : old));
    measure();
    if (!isSlow) drawScene(); // else it is drawn once the figures are in, so that it does not hold them up
  };
}, () => {
  isDragging = false;
  draw();
});
on("status", () => state.status.tasks.length || (decided = null));
on("case tab status", load);
on("draft", draw);
addEventListener("beforeunload", (event) => [...drafts.values()].some((own) => own.cuts) && event.preventDefault());
load();
