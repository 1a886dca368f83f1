// The page: what needs attention, then the cohort, then every case.

const run = JSON.parse(document.getElementById("run").textContent);
const cases = run.cases.map((row, index) => {
  const [cells, columns] = [run.columns.rows[index], {}];
  run.columns.keys.forEach((key, n) => (columns[key] = cells[n]));
  return { review: [], notes: [], unusual: [], index, columns, ...row };
});
const byName = new Map(cases.map((row) => [row.case, row]));
const [main, nav] = [document.querySelector("main"), make("nav", {})];

function section(id, title, style, ...content) {
  main.append(make("section", { id, class: style }, make("h2", {}, title), content));
  nav.append(make("a", { href: `#${id}` }, title));
}

const column = (key) => [heading(key), (row) => row.columns[key]];
const plotted = (key, tolerance) => [...column(key), tolerance === null ? null : () => tolerance];
const pixel = ["source pixel, mm", (row) => row.spacing?.[2]];
const sliceStep = ["source slice step, mm", (row) => row.spacing?.[0]];
const medianHu = ["median HU", (row) => row.hu?.[1]];
const brightHu = ["95th percentile HU", (row) => row.hu?.[2]];
const plots = [
  scatter("Source spacing", cases, [...pixel, (middle) => middle / 10], [...sliceStep, (middle) => middle / 3]),
  scatter("Tissue intensity", cases, [...medianHu, () => 35], [...brightHu, () => 150]),
  ...run.plots.map((plot) => scatter(plot.title, cases, plotted(plot.x, plot.x_tolerance), plotted(plot.y, plot.y_tolerance))),
  stageBars(run.stages),
].filter(Boolean);
const [ofSource, own] = [[pixel, sliceStep, medianHu, brightHu], run.columns.keys.map(column)];
const measures = [
  ...(run.job === "prepare" ? [...ofSource, ...own] : [...own, ...ofSource]),
  ["label change, %", (row) => row.change && Math.abs(row.change), (row) => show(row.change)],
  ["split", (row) => row.split],
  ["seconds", (row) => row.seconds],
].filter(([, value]) => cases.some((row) => isFilled(value(row))));

const URGENCY = ["failed", "quarantined", "to review", "outlier", "pending", "complete by fallback", "complete"];
for (const row of cases) row.urgency = URGENCY.indexOf(status(row)[0]);
const ordered = cases.toSorted((a, b) => a.urgency - b.urgency);
const subsets = [
  ["All cases", () => true],
  ["Quarantined and failed", (row) => row.reason],
  ["To review", (row) => row.review.length],
  ["Outliers", (row) => row.unusual.length],
];
const [stopped, doubted, odd] = subsets.slice(1).map(([, isIn]) => ordered.filter(isIn));

function tiles() {
  const tile = (number, text, style, id) => make("a", { class: `tile ${style}`, href: `#${id}` }, make("b", {}, number), text);
  const counts = Object.entries(STATES).map(([state, [text, style]]) => {
    const number = cases.filter((row) => (row.attempt ?? row.state) === state).length;
    return number ? tile(counted(number), text, style, style === "stop" ? "stopped" : "list") : null;
  });
  return [
    counts.slice(0, 2),
    doubted.length ? tile(counted(doubted.length), "to review", "alert", "doubts") : null,
    odd.length ? tile(counted(odd.length), odd.length === 1 ? "outlier" : "outliers", "alert", "outliers") : null,
    counts.slice(2),
    tile(run.seconds < 120 ? `${run.seconds.toFixed(1)} s` : `${Math.round(run.seconds / 60)} min`, "last run", "faint", "settings"),
  ];
}

document.title = `${run.name} · ctprep ${run.job}`;
main.append(make("h1", {}, document.title), make("div", { class: "tiles" }, tiles()), chooser);
if (["liver", "plan"].includes(run.job)) main.append(make("p", { class: "faint" }, "Engineering measurements, not clinical advice."));
main.append(nav);

const caseColumn = ["case", (row) => row.case, (row) => link(row.case)];
const stateColumn = ["state", (row) => `${row.urgency}`, badge];
const sentence = (title, value) => [title, value, (row) => make("div", { class: "long" }, value(row))];
const open = (row, among) => openCase(row, among);

function attention(id, title, rows, ...columns) {
  if (rows.length) section(id, title, "attention", table(rows, [caseColumn, ...columns], { size: 6, open }));
}

const folderColumn = ["folder", () => null, (row) => foldersOf(row, true)];
attention("stopped", "Quarantined and failed", stopped, stateColumn, sentence("reason", (row) => row.reason), sentence("remedy", (row) => row.remedy), folderColumn);
attention("doubts", "To review", doubted, sentence("what to check", (row) => row.review.join("; ")));
attention("outliers", "Outliers", odd, sentence("what is unusual", (row) => row.unusual.join("; ")));

function card(row, among, key) {
  const frame = make("div", {});
  detailsOf(row).then((details) => {
    const file = details?.files?.find(isPicture);
    frame.append(file ? make("img", { src: address(row, file), alt: file }) : (planes(row) ?? ""));
  });
  const choose = (event) => (event.preventDefault(), openCase(row, among));
  return make("a", { href: link(row.case).hash, click: choose }, frame, make("b", {}, show(row.columns[key])), ` ${row.case}`);
}

const rankings = run.worst.flatMap(([key, end]) => {
  const ranked = cases.filter((row) => Number.isFinite(row.columns[key]));
  ranked.sort((a, b) => (a.columns[key] - b.columns[key]) * (end === "lowest" ? 1 : -1));
  const cards = ranked.slice(0, 4).map((row) => card(row, ranked, key));
  return cards.length ? [make("h3", {}, titled(`${end} ${key}`)), make("div", { class: "cards" }, cards)] : [];
});
if (rankings.length) section("worst", "Worst cases", "", rankings);

// A table whose rows may each belong to a case, and then open it.
function tableOf(packed) {
  const [rows, columns] = unpack(packed, 2);
  const openRow = (entry) => byName.has(entry.case) && openCase(byName.get(entry.case), ordered, entry.picture);
  const linked = columns.map((found) => (found[0] === "case" ? [...found.slice(0, 2), (row) => link(show(row.case))] : found));
  return table(rows, linked, packed.keys.includes("case") ? { open: openRow } : {});
}

run.sections.forEach(([title, packed], n) => packed.rows.length && section(`section-${n}`, title, "", tableOf(packed)));
section("settings", "Run", "", make("pre", {}, run.lines.join("\n") || `ctprep ${run.job}`));
if (plots.length) section("plots", "Cohort", "", make("div", { class: "plots" }, plots));

if (run.classes.length) {
  const columns = [
    ["class", (row) => row.name, (row) => swatch(run.key.find(([name]) => name === row.name) ?? [row.name, []])],
    ["cases", (row) => row.cases],
    ["median change, %", (row) => row.median],
    ["largest change, %", (row) => Math.abs(row.worst), (row) => show(row.worst)],
    ["in", (row) => row.case, (row) => link(row.case)],
  ];
  section("classes", "Label volumes after resampling", "", table(run.classes, columns, { size: 12 }));
}

const toCheck = (row) => [row.reason, ...row.review, ...row.unusual.map((what) => `outlier: ${what}`)].filter(Boolean).join("; ");
const listed = [
  caseColumn,
  [...stateColumn.slice(0, 2), (row) => [badge(row), words(toCheck(row), status(row)[1]), row.page ? make("div", {}, pageLink(row)) : null]],
  ["axial, coronal, sagittal", () => null, planes],
  ...measures,
  ...(cases.some((row) => row.notes.length) ? [["notes", (row) => row.notes.join("; "), (row) => words(row.notes.join("; "))]] : []),
];
const text = (row) => [row.case, status(row)[0], row.split, toCheck(row), ...row.notes, ...Object.values(row.columns)].join(" ");
const offered = subsets.filter(([, isIn]) => cases.some(isIn));
if (cases.length) section("list", "Cases", "", colourKey(run.key), table(ordered, listed, { size: 25, text, subsets: offered, open }));

run.listed.forEach(([name, length], n) => {
  if (!length) return;
  const place = make("div", { style: `min-height: ${31 * Math.min(length, 18)}px` }, `${counted(length)} rows…`);
  const fill = () => load(`table-${n}`).then((packed) => place.replaceChildren(packed ? tableOf(packed) : partsMissing()));
  section(name, titled(name), "", place);
  whenSeen(place, fill);
});
followAddress();
