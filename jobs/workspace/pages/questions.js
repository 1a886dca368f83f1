// The Skills tab, which runs any skill from a form, and the Ask tab, where the agent does.

import { get, post, send } from "./api.js";
import { $, chip, el, fill, pairs, shown, words } from "./dom.js";
import { on, state } from "./state.js";

const MOST_TURNS = 4;
let skills = [];
const history = [];

const isTable = (value) => Array.isArray(value) && value.length > 0 && value.every((row) => row?.constructor === Object);
const link = ({ title, address }) => el("a", { href: /^(#|api\/)/.test(address) ? address : "#", target: address[0] === "#" ? "" : "_blank" }, title);
const origin = (reused) => chip(reused ? "reused" : "computed", reused ? "" : "good");

function table(rows) {
  const keys = [...new Set(rows.flatMap(Object.keys))];
  const cell = (key, value) => (key === "case" && value ? link({ title: value, address: `#${new URLSearchParams({ case: value })}` }) : shown(value));
  return el("div.scroll", {}, el("table", {}, el("tr", {}, keys.map((key) => el("th", {}, words(key)))),
    rows.map((row) => el("tr", {}, keys.map((key) => el("td", {}, cell(key, row[key])))))));
}

function showResult(result) {
  const entries = Object.entries(result.data), grid = result.grid && Object.values(result.grid).filter(Array.isArray).slice(0, 2);
  const source = [result.case ?? "the cohort", result.mask_version !== null && `mask version ${result.mask_version}`,
    grid && `${grid[0].join("×")} voxels of ${grid[1].map((mm) => shown(mm, 2)).join("×")} mm`];
  fill($("result"), el("h3.row", {}, words(result.skill), origin(result.reused)), el("p.dim", {}, source.filter(Boolean).join(" · ")),
    result.warnings.map((warning) => el("p.warning", {}, warning)),
    pairs(Object.fromEntries(entries.filter(([, value]) => !isTable(value)))),
    entries.filter(([, value]) => isTable(value)).map(([key, rows]) => [el("h3", {}, words(key)), table(rows)]),
    el("p.row.wrap", {}, result.links.filter((own) => !own.address.startsWith("#result=")).map(link)),
    result.pictures.filter((address) => address.startsWith("api/")).map((src) => el("img", { src, alt: "" })));
}

export const openResult = async (id) => showResult(await get(`api/skills/results/${encodeURIComponent(id)}`));

/** An input for one parameter of a JSON Schema, and a function that reads it. What has no plain input is typed as JSON. */
function field(name, given, whole) {
  const some = given.anyOf?.find((option) => option.type !== "null") ?? given;
  const own = { ...whole.$defs?.[some.$ref?.split("/").at(-1)], ...some }, required = whole.required?.includes(name);
  let input, parse = (text) => text;
  if (own.enum) {
    input = el("select", {}, !required && el("option"), own.enum.map((value) => el("option", { selected: value === given.default }, String(value))));
    parse = (text) => own.enum.find((value) => String(value) === text);
  } else if (own.type === "boolean") {
    input = el("input", { type: "checkbox", checked: given.default === true });
  } else {
    const isNumber = ["number", "integer"].includes(own.type), isText = own.type === "string";
    input = el("input", { type: isNumber ? "number" : "text", step: "any", required, placeholder: given.default == null ? "" : JSON.stringify(given.default) });
    if (!isText) parse = isNumber ? Number : (text) => { try { return JSON.parse(text); } catch { return text; } };
  }
  const read = () => (input.type === "checkbox" ? [[name, input.checked]] : input.value ? [[name, parse(input.value)]] : []);
  return [el("label", { title: given.description ?? "" }, words(name), input), read];
}

function chooseSkill() {
  const skill = skills.find((own) => own.name === $("skill").value), schema = skill.parameters;
  const fields = Object.entries(schema.properties ?? {}).map(([name, own]) => field(name, own, schema));
  $("skill-help").textContent = skill.description;
  fill($("skill-fields"), fields.map(([label]) => label));
  $("skill-form").onsubmit = async (event) => {
    event.preventDefault();
    const call = { skill: skill.name, case: skill.scope === "case" ? state.case?.name : null, parameters: Object.fromEntries(fields.flatMap(([, read]) => read())) };
    fill($("result"), el("p.dim", {}, "Running…"));
    await post("api/skills/run", call).then(showResult, (error) => fill($("result"), el("p.problem", {}, error.message)));
  };
}

function say(...children) {
  $("talk").append(...children);
  $("talk").scrollTop = $("talk").scrollHeight;
}

const callRow = (call) => el("div.row.wrap", {},
  call.result ? link({ title: words(call.skill), address: `#result=${call.result}` }) : words(call.skill), el("span.dim", {}, call.case),
  call.error ? [chip("failed", "bad"), el("span.dim", {}, call.error)] : origin(call.reused));

/** Each measurement is a link to the result that it was taken from. */
const answerRows = ({ parts, calls }) => [
  el("div.answer", {}, parts.map((part) => (part.result && part.field ? link({ title: part.text, address: `#result=${part.result}` }) : part.text))),
  el("div.row.wrap", {}, [...new Map(calls.flatMap((call) => call.links).filter((own) => !own.address.startsWith("#result=")).map((own) => [own.address, own])).values()].slice(0, 8).map(link)),
];

async function* lines(answer) {
  const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const whole = (rest + part.value).split("\n");
    rest = whole.pop();
    yield* whole.map((line) => JSON.parse(line));
  }
}

$("ask-form").onsubmit = async (event) => {
  event.preventDefault();
  const question = $("question").value, waiting = el("div.dim", {}, "Thinking…"), button = $("ask-form").querySelector("button");
  [$("question").value, button.disabled] = ["", true];
  say(el("div.asked", {}, question), waiting);
  try {
    for await (const { call, answer, error } of lines(await send("api/ask", { question, case: state.case?.name, history: history.slice(-MOST_TURNS) }))) {
      if (call) say(callRow(call), waiting);
      if (error) say(el("p.problem", {}, error));
      if (answer) say(...answerRows(answer));
      if (answer) history.push({ question, answer: answer.text });
    }
  } finally {
    waiting.remove();
    button.disabled = false;
  }
};

on("tab", async () => {
  if (state.tab !== "skills" || skills.length) return;
  skills = await get("api/skills/list");
  fill($("skill"), skills.map((own) => el("option", { value: own.name }, words(own.name)))).onchange = chooseSkill;
  chooseSkill();
});
on("cohort", () => {
  $("ask-form").hidden = !state.cohort.can_ask;
  if ($("talk").children.length) return;
  say(el("p.dim", {}, state.cohort.can_ask ? "Every figure in an answer comes from a skill, and links to its result. The agent can propose an edit, and only you can save it."
    : "No language model is set. Start the server with --llm-url and --llm-model to ask in words. Every skill runs from the Skills tab without one."));
});
