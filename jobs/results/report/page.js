"use strict";
const [cases, run] = ["cases", "run"].map((id) => JSON.parse(document.getElementById(id).textContent));
const main = document.querySelector("main");
const STATES = {
  complete_agent: "complete",
  complete_fallback: "complete by fallback",
  quarantined: "quarantined",
  failed_system: "failed",
  pending: "pending",
};
const OUTLIER_SCORE = 3.5;

// Strings become text nodes, so nothing from the data is ever parsed as HTML.
function make(tag, attributes, ...children) {
  const isSvg = ["svg", "g", "line", "circle", "rect", "text", "title"].includes(tag);
  const node = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child != null) node.append(child);
  return node;
}

const rounded = (value) => (Math.abs(value) < 1e6 ? +value.toPrecision(6) : Math.round(value));
const show = (value) => String(typeof value === "number" ? rounded(value) : (value ?? ""));
const heading = (key) => key.replaceAll("_", " ");
const median = (values) => Float64Array.from(values).sort()[values.length >> 1];
const sum = (values) => values.reduce((a, b) => a + b, 0);
const picture = (data, alt) => (data ? make("img", { src: `data:image/jpeg;base64,${data}`, alt }) : "");

function section(id, title, ...content) {
  main.append(make("section", { id }, make("h2", {}, title), ...content));
}

// A column is [title, value of a row, cell of a row]. Only one page of rows is ever in the document.
function table(rows, columns, size, searched) {
  const view = { page: 0, by: null, sign: 1, rows };
  const body = make("tbody", {});
  const count = make("span", { class: "faint" });
  const search = make("input", { type: "search", placeholder: "Filter", "aria-label": "Filter", input: refresh });
  const heads = columns.map(([title], n) => make("th", {}, make("button", { click: () => sort(n) }, title)));
  const turn = (step) => () => {
    view.page = Math.max(0, Math.min(view.page + step, Math.ceil(view.rows.length / size) - 1));
    draw();
  };
  const order = new Intl.Collator("en", { numeric: true });

  function sort(n) {
    view.sign = view.by === n ? -view.sign : 1;
    view.by = n;
    heads.forEach((head) => head.removeAttribute("aria-sort"));
    heads[n].setAttribute("aria-sort", view.sign > 0 ? "ascending" : "descending");
    refresh();
  }

  function refresh() {
    const word = search.value.toLowerCase();
    const text = searched ?? ((row) => columns.map(([, value]) => show(value(row))).join(" "));
    view.rows = rows.filter((row) => !word || text(row).toLowerCase().includes(word));
    if (view.by !== null) {
      const value = columns[view.by][1];
      view.rows.sort((first, second) => {
        const [a, b] = [value(first) ?? "", value(second) ?? ""];
        if (a === "" || b === "") return (a === "") - (b === "");
        return view.sign * (typeof a === "number" && typeof b === "number" ? a - b : order.compare(a, b));
      });
    }
    const isNamed = (row) => row.case?.toLowerCase() === word;
    if (word) view.rows.sort((a, b) => isNamed(b) - isNamed(a));
    view.page = 0;
    draw();
  }

  function draw() {
    const shown = view.rows.slice(view.page * size, (view.page + 1) * size);
    const cell = (row, [, value, render]) => {
      const content = render ? render(row) : show(value(row));
      return make("td", { class: typeof content === "string" && content.length > 40 ? "long" : "" }, content);
    };
    body.replaceChildren(...shown.map((row) => make("tr", {}, columns.map((column) => cell(row, column)))));
    const first = view.page * size;
    count.textContent = `${shown.length ? first + 1 : 0}–${first + shown.length} of ${view.rows.length}`;
  }

  draw();
  const buttons = [make("button", { click: turn(-1) }, "Previous"), make("button", { click: turn(1) }, "Next")];
  const controls = rows.length > size || searched ? make("div", { class: "controls" }, search, buttons, count) : null;
  const grid = make("table", {}, make("thead", {}, make("tr", {}, heads)), body);
  return make("div", {}, controls, make("div", { class: "scroll" }, grid));
}

function find(name) {
  const search = document.querySelector("#list input");
  search.value = name;
  search.dispatchEvent(new Event("input"));
  search.scrollIntoView();
}

const link = (name) => make("a", { href: "#list", click: () => find(name) }, name);
const caseColumn = ["case", (row) => row.case, (row) => link(row.case)];

// By the median absolute deviation. `least` keeps a very uniform cohort from making outliers of trifles.
function outlier(values, least) {
  const middle = median(values);
  const spread = Math.max(1.4826 * median(values.map((value) => Math.abs(value - middle))), least(middle));
  return (value) => values.length >= 5 && Math.abs(value - middle) > OUTLIER_SCORE * spread;
}

function axis(values, from, to) {
  let [low, high] = values.reduce(([a, b], value) => [Math.min(a, value), Math.max(b, value)], [Infinity, -Infinity]);
  const margin = (high - low || Math.abs(high) || 1) * 0.08;
  [low, high] = [low - margin, high + margin];
  const rough = (high - low) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((n) => n * power >= rough) * power;
  const ticks = [];
  for (let n = Math.ceil(low / step); n * step <= high; n++) ticks.push(n * step);
  return { ticks, at: (value) => from + ((value - low) / (high - low)) * (to - from) };
}

// Each of `x` and `y` is [title, value of a case, least spread]. Outliers are noted on their cases.
function scatter(title, x, y) {
  const rows = cases.filter((row) => [x, y].every(([, value]) => Number.isFinite(value(row))));
  if (!rows.length) return null;
  const [across, up] = [axis(rows.map(x[1]), 56, 430), axis(rows.map(y[1]), 226, 8)];
  const tests = [x, y].map(([, value, least]) => (least ? outlier(rows.map(value), least) : () => false));
  const spots = new Map();
  let odd = 0;
  for (const row of rows) {
    const unusual = [x, y].filter(([, value], n) => tests[n](value(row)));
    row.unusual.push(...unusual.map(([name, value]) => `${name} ${show(value(row))}`));
    odd += unusual.length > 0;
    const [cx, cy] = [across.at(x[1](row)), up.at(y[1](row))].map(Math.round);
    const spot = { cx, cy, r: 3.5, class: unusual.length ? "alert" : "", click: () => find(row.case) };
    const pixel = `${cx} ${cy}`;
    if (!spots.get(pixel)?.[0].class) spots.set(pixel, [spot, `${row.case}: ${show(x[1](row))}, ${show(y[1](row))}`]);
  }
  const outliersOnTop = [...spots.values()].sort(([a], [b]) => Boolean(a.class) - Boolean(b.class));
  const label = (text, attributes) => make("text", { "text-anchor": "middle", ...attributes }, text);
  const plot = make(
    "svg",
    { viewBox: "0 0 440 262", role: "img", "aria-label": title },
    across.ticks.map((t) => make("g", { transform: `translate(${across.at(t)})` }, make("line", { y1: 8, y2: 226 }), label(show(t), { y: 240 }))),
    up.ticks.map((t) => make("g", { transform: `translate(0 ${up.at(t)})` }, make("line", { x1: 56, x2: 430 }), label(show(t), { x: 50, y: 4, "text-anchor": "end" }))),
    label(x[0], { x: 243, y: 257 }),
    label(y[0], { transform: "translate(11 117) rotate(-90)" }),
    outliersOnTop.map(([spot, tip]) => make("circle", spot, make("title", {}, tip))),
  );
  return make("figure", {}, make("h3", {}, title, odd ? make("span", { class: "alert" }, ` · outliers: ${odd}`) : null), plot);
}

function stages() {
  const totals = new Map();
  const timed = cases.filter((row) => row.state.startsWith("complete"));
  for (const row of timed) {
    for (const [stage, seconds] of Object.entries(row.seconds)) totals.set(stage, (totals.get(stage) ?? 0) + seconds);
  }
  if (!totals.size) return null;
  const longest = Math.max(...totals.values()) || 1;
  const bars = [...totals].map(([stage, seconds], n) =>
    make(
      "g",
      { transform: `translate(0 ${12 + n * 26})` },
      make("text", { y: 13 }, stage),
      make("rect", { x: 64, width: (300 * seconds) / longest + 1, height: 18 }),
      make("text", { x: 70 + (300 * seconds) / longest, y: 13 }, `${show(+((1000 * seconds) / timed.length).toPrecision(3))} ms`),
    ),
  );
  return make("figure", {}, make("h3", {}, "Mean time for each stage"), make("svg", { viewBox: "0 0 440 262" }, bars));
}

document.title = `${run.name} · ctprep ${run.job}`;
for (const row of cases) row.unusual = [];
const tile = (number, words, isAlert) => make("div", { class: isAlert ? "tile alert" : "tile" }, make("b", {}, number), words);
const doubted = cases.filter((row) => row.review.length);
const counts = Object.entries(STATES).map(([state, words]) => [cases.filter((row) => row.state === state).length, words]);
main.append(
  make("h1", {}, document.title),
  make(
    "div",
    { class: "tiles" },
    counts.filter(([n]) => n).map(([n, words]) => tile(n.toLocaleString("en"), words, !words.startsWith("complete"))),
    doubted.length ? tile(doubted.length.toLocaleString("en"), "to review", true) : null,
    tile(run.seconds < 120 ? `${run.seconds.toFixed(1)} s` : `${Math.round(run.seconds / 60)} min`, "last run"),
  ),
  make("pre", {}, [...run.settings.map((line) => line.trim()), ...run.notes].join("\n")),
);
if (["liver", "plan"].includes(run.job)) main.append(make("p", { class: "faint" }, "Engineering measurements, not clinical advice."));

if (doubted.length) {
  const findings = ["what to check", (row) => row.review.join("; ")];
  section("doubts", "Complete, but to review", table(doubted, [caseColumn, findings], 10));
}
const stopped = cases.filter((row) => row.reason);
if (stopped.length) {
  const columns = ["reason", "remedy"].map((key) => [key, (row) => row[key]]);
  section("stopped", "Quarantined and failed", table(stopped, [caseColumn, ["state", (row) => STATES[row.state]], ...columns], 15));
}

const column = (key) => [heading(key), (row) => row.columns[key]];
const plotted = (key, tolerance) => [...column(key), tolerance === null ? null : () => tolerance];
const tenth = (middle) => middle / 10;
const plots = [
  scatter("Source spacing", ["pixel, mm", (row) => row.spacing?.[2], tenth], ["slice step, mm", (row) => row.spacing?.[0], (m) => m / 3]),
  scatter("Tissue intensity", ["median HU", (row) => row.hu?.[1], () => 35], ["95th percentile HU", (row) => row.hu?.[2], () => 150]),
  ...run.plots.map((plot) => scatter(plot.title, plotted(plot.x, plot.x_tolerance), plotted(plot.y, plot.y_tolerance))),
  stages(),
].filter(Boolean);
if (plots.length) section("plots", "Cohort", make("div", { class: "plots" }, plots));

if (run.classes.length) {
  const swatch = (row) => [make("span", { class: "swatch", style: `background: rgb(${row.rgb.map(Number)})` }), row.name];
  const columns = [
    ["class", (row) => row.name, swatch],
    ["cases", (row) => row.cases],
    ["median change, %", (row) => row.median],
    ["largest change, %", (row) => Math.abs(row.worst), (row) => show(row.worst)],
    ["in", (row) => row.case, (row) => link(row.case)],
  ];
  section("classes", "Label volumes after resampling", table(run.classes, columns, 12));
}

const keysOf = (objects) => [...new Set(objects.flatMap(Object.keys))];
const own = keysOf(cases.map((row) => row.columns)).filter((key) => key !== "review");
const remarks = (row) => [row.reason, ...row.unusual.map((what) => `outlier: ${what}`), ...row.notes].filter(Boolean).join("; ");
const listed = [
  ["case", (row) => row.case],
  ["axial, coronal, sagittal", (row) => +!row.picture, (row) => picture(row.picture, "Three planes with labels")],
  ["state", (row) => STATES[row.state], (row) => make("span", { class: row.reason ? "alert" : "" }, STATES[row.state])],
  ["split", (row) => row.split],
  ...own.map(column),
  ...(run.classes.length ? [["label change, %", (row) => row.change && Math.abs(row.change), (row) => show(row.change)]] : []),
  ["seconds", (row) => +sum(Object.values(row.seconds)).toFixed(2)],
  ...(doubted.length ? [["review", (row) => row.review.join("; "), (row) => make("span", { class: "alert" }, row.review.join("; "))]] : []),
  ["notes", remarks],
];
const everything = (row) => [row.case, STATES[row.state], row.split, remarks(row), ...row.review, ...Object.values(row.columns)].join(" ");

// A case's files stay in its store, so the page does not grow with them and loads only those in view.
const address = (row, file) => ["cases", `${row.case}.ome.zarr`, "review", file].map((part) => encodeURIComponent(part.toWellFormed())).join("/");
const isSlice = (file) => file.endsWith(".png");
const isScene = (file) => file.endsWith(".html");

function slicesAndFiles(row) {
  const open = (file, content) => make("a", { href: address(row, file), target: "_blank" }, content);
  const slices = row.files.filter(isSlice).map((file) => open(file, make("img", { src: address(row, file), alt: file, loading: "lazy" })));
  const others = row.files.filter((file) => !isSlice(file)).sort((a, b) => isScene(b) - isScene(a));
  const links = others.map((file) => open(file, isScene(file) ? make("b", {}, `3-D ${heading(file.slice(0, -5))}`) : file));
  return [make("div", { class: "slices" }, slices), make("div", { class: "files" }, links)];
}

function lesionsOf(row) {
  const rows = row.tables?.lesions ?? [];
  const keys = keysOf(rows).filter((key) => /^(lesion|volume_ml|diameter_mm|[a-z]+_distance_mm)$/.test(key));
  const cell = (key) => (entry) => (entry[key] == null ? "" : show(+entry[key].toFixed(key === "volume_ml" ? 2 : 1)));
  const columns = keys.map((key) => [heading(key), (entry) => entry[key], cell(key)]);
  const none = row.columns.lesions === 0 ? "No lesions." : "No tumour mask.";
  return [make("div", { class: "scroll" }, rows.length ? table(rows, columns, 100) : none), make("p", { class: "alert" }, row.review.join("; "))];
}

const reviewed = cases.filter((row) => row.files?.length);
if (reviewed.length) {
  const isLiver = run.job === "liver";
  const columns = [caseColumn, [isLiver ? "key slices and files" : "files", (row) => row.files.length, slicesAndFiles]];
  if (isLiver) columns.push(["lesions", (row) => row.columns.lesions, lesionsOf]);
  section("review", "Slices, scenes and files", table(reviewed, columns, isLiver ? 4 : 15, everything));
}

for (const name of keysOf(cases.map((row) => row.tables ?? {}))) {
  const rows = cases.flatMap((row) => (row.tables?.[name] ?? []).map((entry) => ({ ...entry, case: row.case })));
  const columns = keysOf(rows).filter((key) => key !== "case").map((key) => [heading(key), (row) => row[key]]);
  section(name, heading(name).replace(/^./, (letter) => letter.toUpperCase()), table(rows, [caseColumn, ...columns], 15));
}
section("list", "Cases", table(cases, listed, 50, everything));
