// The tools that change masks. The server holds this tab's unsaved edits and its candidate.

import { casePath, post } from "./api.js";
import { poll, reloadCase } from "./cohort.js";
import { $, el, fill, rgb } from "./dom.js";
import { closeUp, loadPlanes, tools } from "./planes.js";
import { hasResult, on, state, tell } from "./state.js";

const MOST_POINTS = 5000;
const strokes = new Set();
let queue = Promise.resolve();

const editable = () => (hasResult() ? state.case.structures.filter((own) => own.is_editable) : []);
const radius = () => $("radius").valueAsNumber;

/** Requests reach the server in the order in which the user made them, and each goes to the case that was open. */
async function inTurn(work) {
  const own = state.case, done = queue.then(() => work(own));
  queue = done.catch(() => {});
  return done;
}

const change = (path, body) => inTurn(async ({ name, seal }) => {
  const draft = await post(casePath(name, path), body && { ...body, seal });
  if (state.case.name !== name) return;
  state.case.draft = draft;
  tell("draft", "masks");
  await loadPlanes();
});

export function edit(...operations) {
  state.clicks = [];
  return change("/edits", { operations });
}

/** Show operations as a candidate, which changes nothing until it is kept. */
export async function suggest(operations) {
  await change("/edits", { operations, is_candidate: true });
  if (state.case.draft.candidate?.focus) closeUp(state.case.draft.candidate.focus, 130);
}

export function act(action) {
  state.clicks = [];
  if (editable().length) return change(`/draft/${action}`);
}

/** While clicks are being made, this takes back the last one. */
export const undo = () => (state.clicks.length > 1 ? segment(state.clicks.slice(0, -1)) : act(state.case?.draft?.candidate ? "dismiss" : "undo"));

export const save = () => state.case?.draft?.steps.length && inTurn(async ({ name }) => {
  try {
    await post(casePath(name, "/save"));
    state.clicks = [];
  } finally {
    await Promise.all([reloadCase(), poll()]);
  }
});

async function segment(clicks) {
  const before = state.clicks;
  state.clicks = clicks;
  tell("look");
  try {
    await change("/edits", { operations: [{ op: "clicks", structure: state.structure, clicks }], is_candidate: true });
  } catch (error) {
    if (state.clicks === clicks) state.clicks = before;
    tell("look");
    throw error;
  }
}

function brush(erase) {
  let stroke = null;
  return {
    press: (plane, event) => strokes.add((stroke = { plane, erase, points: [plane.voxelAt(event)] })),
    drag(plane, event) {
      const voxel = plane.voxelAt(event);
      if (String(voxel) !== String(stroke.points.at(-1)) && stroke.points.length < MOST_POINTS) stroke.points.push(voxel);
    },
    async release(plane) {
      const own = stroke, flat_along = $("ball").checked ? null : plane.axis;
      try {
        await edit({ op: "brush", structure: state.structure, points: own.points, radius_mm: radius(), erase, flat_along });
      } finally {
        strokes.delete(own);
        plane.draw();
      }
    },
    draw(plane, pen) {
      const colour = editable().find((own) => own.name === state.structure).colour, size = Math.max(radius() * plane.pixelsPerMm, 1.5);
      for (const own of [...strokes].filter((other) => other.plane === plane)) {
        Object.assign(pen, { strokeStyle: own.erase ? "#0008" : rgb(colour, 0.4), lineWidth: 2 * size, lineCap: "round", lineJoin: "round" }).beginPath();
        for (const { x, y } of [own.points[0], ...own.points].map((voxel) => plane.pixelOf(voxel))) pen.lineTo(x, y);
        pen.stroke();
      }
      if (!plane.pointer) return;
      const { x, y } = plane.pixelOf(plane.pointer);
      Object.assign(pen, { strokeStyle: erase ? "#fff" : rgb(colour), lineWidth: 1 }).beginPath();
      pen.arc(x, y, size, 0, 2 * Math.PI);
      pen.stroke();
    },
  };
}

Object.assign(tools, {
  brush: brush(false),
  eraser: brush(true),
  clicks: { press: (plane, event) => segment([...state.clicks, { voxel: plane.voxelAt(event), positive: !event.shiftKey }]) },
  piece: { press: (plane, event) => edit({ op: "delete_piece", structure: state.structure, voxel: plane.voxelAt(event) }) },
});

export function chooseTool(tool) {
  const isUsable = editable().length && (tool !== "clicks" || state.case.channels.length);
  state.tool = isUsable ? tool : "look";
  if (state.tool !== "look") state.hidden.delete(state.structure);
  if (state.tool !== "look") state.areMasksOff = false;
  drawToolbar();
  tell("masks");
}

export function resizeBrush(by) {
  $("radius").valueAsNumber += by;
  $("radius").oninput();
}

function drawToolbar() {
  const draft = state.case?.draft, canEdit = editable().length > 0;
  for (const button of $("tools").children) {
    button.ariaPressed = button.dataset.tool === state.tool;
    button.disabled = button.dataset.tool !== "look" && (!canEdit || (button.dataset.tool === "clicks" && !state.case.channels.length));
  }
  $("structure").hidden = $("history").hidden = !canEdit;
  $("brush").hidden = !["brush", "eraser"].includes(state.tool);
  $("radius-mm").textContent = `${radius()} mm`;
  $("undo").disabled = !draft?.steps.length && !draft?.candidate;
  $("redo").disabled = !draft?.undone;
  $("save").disabled = !draft?.steps.length;
  $("candidate").hidden = !draft?.candidate;
  $("candidate-title").textContent = draft?.candidate?.title ?? "";
  $("views").style.cursor = state.tool === "look" ? "" : "crosshair";
}

on("opened", () => {
  const names = editable().map((own) => own.name);
  state.structure = [state.structure, "tumor", names.at(-1)].find((name) => names.includes(name)) ?? "";
  fill($("structure"), names.map((name) => el("option", { value: name, selected: name === state.structure }, name)));
  state.clicks = [];
  chooseTool(state.tool);
});
on("case draft", drawToolbar);
for (const button of $("tools").children) button.onclick = () => chooseTool(button.dataset.tool);
for (const action of ["redo", "keep", "dismiss"]) $(action).onclick = () => act(action);
$("undo").onclick = undo;
$("save").onclick = save;
$("structure").onchange = () => {
  state.structure = $("structure").value;
  state.clicks.length ? segment(state.clicks) : chooseTool(state.tool);
};
$("radius").oninput = () => {
  drawToolbar();
  tell("look");
};
addEventListener("beforeunload", (event) => (state.status.unsaved.length || state.case?.draft?.steps.length) && event.preventDefault());
