// The list of cases, the open case, verdicts, and what the server is working on.

import { Refusal, casePath, get, latest, post } from "./api.js";
import { $, chip, counted, el, fill, toast } from "./dom.js";
import { hasResult, isBusy, on, state, tell } from "./state.js";

const ROW = 44;
const VERDICTS = { accepted: ["accepted", "good"], rejected: ["rejected", "bad"], changed: ["changed since accepted", "warn"] };
const STATES = { quarantined: ["quarantined", "bad"], failed_system: ["failed", "bad"], pending: ["pending"] };
const FILTERS = {
  all: () => true,
  unreviewed: (row) => !row.verdict || row.verdict === "changed",
  flagged: (row) => row.flags,
  accepted: (row) => row.verdict === "accepted",
  rejected: (row) => row.verdict === "rejected",
  unfinished: (row) => row.state in STATES,
};

let rows = [], listed = [], wanted = null, lastProblem = "";

const loadCohort = latest(async () => {
  state.cohort = await get("api/cases");
  rows = state.cohort.cases.map(([name, own, verdict, flags, summary]) => ({ name, state: own, verdict, flags, summary }));
  tell("cohort");
});

export const reloadCase = latest(async () => {
  if (wanted === null) return;
  const name = wanted, before = state.case;
  const loaded = await get(casePath(name)).catch((error) => ({ name, reason: error.message, review: [], notes: [] }));
  if (name !== wanted) return;
  state.case = loaded;
  if (before?.name !== name || String(before.affine) + before.shape !== String(loaded.affine) + loaded.shape) tell("opened");
  tell("case");
  if (before?.seal !== loaded.seal || before?.saved_version !== loaded.saved_version) tell("masks");
});

export function openCase(name) {
  wanted = name;
  const top = listed.findIndex((row) => row.name === name) * ROW, box = $("cases");
  if (top >= 0) box.scrollTop = Math.min(Math.max(box.scrollTop, top + ROW - box.clientHeight), top);
  drawRows();
  return reloadCase();
}

/** Open the next listed case in a direction, even if the open one has just left the filter. */
export function step(direction) {
  const names = new Set(listed.map((row) => row.name));
  let at = rows.findIndex((row) => row.name === wanted) + direction;
  while (rows[at] && !names.has(rows[at].name)) at += direction;
  if (rows[at]) openCase(rows[at].name);
}

/** A verdict is only ever given on the case that is on show. */
export async function judge(verdict, goesOn) {
  if (!hasResult() || state.case.name !== wanted) return;
  const { name, seal } = state.case;
  if (verdict === "accepted" && state.case.draft.steps.length) return toast("This case has unsaved edits. Save or undo them first.");
  if (verdict === "accepted" && state.case.saved_version > state.case.measured_version) return toast("This case's new measurements are not in yet. Accept it once they are.");
  if (goesOn) step(1);
  await post(casePath(name, "/verdict"), { verdict, seal });
  await poll();
}

function filterRows() {
  const text = $("search").value.trim().toLowerCase(), passes = FILTERS[$("filter").value];
  listed = rows.filter((row) => passes(row) && row.name.toLowerCase().includes(text));
  $("rows").style.height = `${listed.length * ROW}px`;
  const [accepted, rejected] = ["accepted", "rejected"].map((own) => rows.filter(FILTERS[own]).length.toLocaleString("en"));
  const part = listed.length < rows.length ? `${listed.length.toLocaleString("en")} of ` : "";
  $("tally").textContent = `${part}${counted(rows.length, "case")} · ${accepted} ✓ · ${rejected} ✗`;
  drawRows();
}

/** Only the rows in view exist. */
function drawRows() {
  const first = Math.floor($("cases").scrollTop / ROW), count = Math.ceil($("cases").clientHeight / ROW) + 1;
  fill($("rows"), listed.slice(first, first + count).map((row, n) => {
    const mark = (state.status.unsaved.includes(row.name) ? ["unsaved", "warn"] : STATES[row.state]) ?? (row.verdict ? [row.verdict, VERDICTS[row.verdict][1]] : row.flags && ["review", "warn"]);
    const made = el("div", { role: "option", ariaSelected: row.name === wanted, title: row.name, onpointerdown: () => openCase(row.name) },
      el("b", {}, row.name), mark ? chip(...mark) : el("span"), el("small", {}, row.summary));
    made.style.top = `${(first + n) * ROW}px`;
    return made;
  }));
}

function drawHeading() {
  const own = state.case, unsaved = own?.draft?.steps.length, isBehind = own?.saved_version > own?.measured_version;
  const isWaiting = own?.state === "pending" || (!own?.state && state.status.tasks.length > 0);
  $("name").textContent = own?.name ?? "";
  fill($("chips"), own && [
    STATES[own.state] && chip(...STATES[own.state]),
    own.verdict === "changed" && chip(...VERDICTS.changed),
    hasResult() && chip(own.saved_version ? `saved version ${own.saved_version}` : "as delivered", own.saved_version && "good"),
    isBehind && chip(isBusy("Measuring") ? "measuring…" : "not measured yet", "warn"),
    unsaved ? chip(counted(unsaved, "unsaved edit"), "warn") : null,
  ]);
  for (const [id, verdict] of [["accept", "accepted"], ["reject", "rejected"]]) {
    Object.assign($(id), { hidden: !hasResult(), ariaPressed: own?.verdict === verdict });
    $(id).onclick = () => judge(own.verdict === verdict ? null : verdict, false);
  }
  $("toolbar").hidden = $("readout").hidden = !($("blank").hidden = hasResult());
  if (own) fill($("blank"), el("h2", {}, isWaiting ? "Waiting for its run" : "This case has no result"), !isWaiting && [el("p", {}, own.reason), el("p.dim", {}, own.remedy)]);
  else if (state.cohort?.takes_uploads && !rows.length) fill($("blank"), el("h2", {}, "No cases yet"), el("p.dim", {}, "Upload a scan with its masks, or let a segmenter make them."), el("button.primary", { onclick: () => $("open-upload").click() }, "Upload a case"));
  else fill($("blank"));
}

function drawActivity() {
  const { tasks: [task], progress, message, problems } = state.status, isJob = Boolean(task) && !task.case;
  const count = progress?.total ? `${progress.title} ${progress.done.toLocaleString("en")} of ${progress.total.toLocaleString("en")}` : "";
  const text = task ? [count || `${task.title} ${task.case}`.trim() + "…", message].filter(Boolean).join(" · ") : problems[""] ?? "";
  Object.assign($("activity"), { textContent: text, title: text });
  Object.assign($("progress"), { hidden: !count, max: progress?.total || 1, value: progress?.done ?? 0 });
  $("cancel").hidden = !isJob;
  $("resume").disabled = $("plan-all").disabled = isJob || !rows.length;
  if (problems[""] && problems[""] !== lastProblem) toast(problems[""]);
  lastProblem = problems[""];
}

let timer;

/** Ask what has changed: often while the server works, and now and then otherwise. */
export const poll = latest(async () => {
  clearTimeout(timer);
  try {
    const status = await get("api/status"), isNews = JSON.stringify(status) !== JSON.stringify(state.status);
    const isHalfDone = state.cohort && status.tasks[0]?.title === "Measuring";
    if (status.stamp !== state.cohort?.stamp && !isHalfDone) await (state.cohort ? reloadCase().then(loadCohort) : loadCohort());
    state.status = status;
    if (isNews) tell("status");
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    state.status = { ...state.status, tasks: [], problems: { "": error.message } };
    tell("status");
  } finally {
    const [task] = state.status.tasks;
    timer = setTimeout(poll, !task ? 1000 : task.case ? 80 : 300);
  }
});

export async function startJob(job, options) {
  await post("api/jobs", { job, ...options });
  await poll();
}

on("cohort", () => {
  const { folder, job, takes_uploads, is_changeable } = state.cohort;
  $("folder").textContent = `${folder} · ${job}`;
  document.title = `${folder} · ctprep`;
  $("open-upload").hidden = !takes_uploads;
  $("resume").hidden = !is_changeable;
  $("plan-all").hidden = !is_changeable || job !== "liver";
  filterRows();
  if (wanted === null && rows.length) openCase((rows.find((row) => !(row.state in STATES)) ?? rows[0]).name);
});
on("cohort case draft status", drawHeading);
on("cohort status", drawActivity);
on("status", drawRows);
$("search").oninput = $("filter").onchange = filterRows;
$("cases").onscroll = drawRows;
new ResizeObserver(drawRows).observe($("cases"));
$("resume").onclick = () => startJob("resume");
$("plan-all").onclick = () => startJob("plan");
$("cancel").onclick = () => post("api/jobs/cancel");
