// The page's address, its tabs and its keys.

import { Refusal } from "./api.js";
import { judge, openCase, poll, reloadCase, step } from "./cohort.js";
import { showLesion } from "./details.js";
import { $, toast } from "./dom.js";
import * as masks from "./editing.js";
import { hovered, loadPlanes, planes, resetViews } from "./planes.js";
import { openResult } from "./questions.js";
import { hasResult, moveTo, on, state, tell } from "./state.js";
import "./upload.js";

let surfaces = null; // the 3-D view and the plan, which are loaded after the first picture

function chooseTab(name) {
  state.tab = name;
  for (const button of $("tabs").children) $(`${button.dataset.tab}-panel`).hidden = !(button.ariaSelected = button.dataset.tab === name);
  tell("tab");
}

function writeAddress() {
  if (state.case) history.replaceState(null, "", `#${new URLSearchParams({ case: state.case.name, tab: state.tab })}`);
}

/** An address can show a candidate edit. It never changes or saves anything. */
async function followAddress() {
  const asked = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const tab = asked.result ? "skills" : asked.tab;
  chooseTab(["case", "plan", "skills", "ask"].includes(tab) ? tab : state.tab);
  if (asked.result) await openResult(asked.result);
  if (!asked.case) return;
  await openCase(asked.case);
  if (!hasResult() || state.case.name !== asked.case) return;
  if (asked.lesion) showLesion(+asked.lesion);
  if (/^\d+$/.test(asked.slice)) moveTo(state.cursor.with(0, +asked.slice));
  if (asked.propose) await masks.suggest(await new Response(asked.propose).json().catch(() => []));
}

const editor = () => (surfaces?.hasEdits() ? surfaces : { ...masks, redo: () => masks.act("redo") });
const scroll = (by) => (hovered?.scroll ?? planes[0].keys.scroll)(by);
const WITH_CONTROL = { z: (event) => editor()[event.shiftKey ? "redo" : "undo"](), y: () => editor().redo(), s: () => editor().save() };
const ON_ANY_CASE = { j: () => step(1), k: () => step(-1), "?": () => $("help").showModal() };
const ON_A_RESULT = {
  a: () => judge("accepted", true),
  r: () => judge("rejected", true),
  u: () => judge(null, false),
  arrowup: () => scroll(1),
  arrowdown: () => scroll(-1),
  f: () => hovered?.enlarge(),
  0: resetViews,
  h: () => {
    state.areMasksOff = !state.areMasksOff;
    tell("look");
  },
  "[": () => masks.resizeBrush(-1),
  "]": () => masks.resizeBrush(1),
  ...Object.fromEntries(Object.entries({ v: "look", b: "brush", e: "eraser", c: "clicks", d: "piece" }).map(([key, tool]) => [key, () => masks.chooseTool(tool)])),
};
const ON_A_CANDIDATE = { enter: () => masks.act("keep"), escape: () => masks.act("dismiss") };

addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("select, input:not([type=checkbox], [type=range])"), key = event.key.toLowerCase();
  if (isTyping || event.altKey || document.querySelector("dialog[open]") || (event.repeat && "aru".includes(key))) return;
  const keys = event.ctrlKey || event.metaKey ? WITH_CONTROL : { ...ON_ANY_CASE, ...(hasResult() && ON_A_RESULT), ...(state.case?.draft?.candidate && ON_A_CANDIDATE) };
  if (!keys[key]) return;
  event.preventDefault();
  keys[key](event);
});
addEventListener("change", ({ target }) => target.matches("main select, #filter") && target.blur()); // so that keys work again
addEventListener("unhandledrejection", (event) => {
  if (event.reason instanceof Refusal) event.preventDefault();
  toast(event.reason.message);
});
addEventListener("hashchange", followAddress);
for (const button of $("tabs").children) button.onclick = () => chooseTab(button.dataset.tab);
$("open-help").onclick = ON_ANY_CASE["?"];
on("case tab", writeAddress);

await Promise.all([followAddress().catch((error) => toast(error.message)), poll()]);
await reloadCase();
await loadPlanes().catch(() => {});
surfaces = await import("./plan.js");
