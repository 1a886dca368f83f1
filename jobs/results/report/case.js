// One case, opened large: what to check, its pictures, its rows and its files.

const dialog = document.querySelector("dialog");
const [parts, waiting] = [new Map(), new Map()];
const STATES = {
  failed_system: ["failed", "stop"],
  quarantined: ["quarantined", "stop"],
  pending: ["pending", "alert"],
  complete_fallback: ["complete by fallback", "good"],
  complete_agent: ["complete", "good"],
};
// Each letter, with its place in tiles from the left and from the top: axial, coronal, sagittal.
const LETTERS = [["R", 0.06, 0.5], ["L", 0.94, 0.5], ["A", 0.5, 0.07], ["R", 1.06, 0.5], ["L", 1.94, 0.5], ["S", 1.5, 0.07], ["A", 2.06, 0.5], ["P", 2.94, 0.5], ["S", 2.5, 0.07]];

// A part is in the page or, for a large cohort, a script beside it that calls `receive`. It is null if that is missing.
function load(name) {
  const find = (resolve) => {
    const inPage = document.getElementById(name);
    if (inPage) return resolve(JSON.parse(inPage.textContent));
    waiting.set(name, resolve);
    document.head.append(make("script", { src: `${run.partsFolder}/${name}.js`, error: () => resolve(null) }));
  };
  if (!parts.has(name)) parts.set(name, new Promise(find));
  return parts.get(name);
}

// Parts that are beside the page are read only for what comes near the screen.
function whenSeen(node, fill) {
  if (document.getElementById("cases-0")) return fill();
  const notice = (seen, observer) => seen.at(-1).isIntersecting && (observer.disconnect(), fill());
  new IntersectionObserver(notice, { rootMargin: "200px" }).observe(node);
}

function receive(name, part) {
  waiting.get(name)(part);
}

const detailsOf = async (row) => (await load(`cases-${Math.floor(row.index / run.casesInAPart)}`))?.find(([name]) => name === row.case)?.[1];
const partsMissing = () => make("p", { class: "alert" }, `Pictures and tables are in the folder ${run.partsFolder}/, which must stay beside this page.`);
const address = (row, file) => encoded(`cases/${row.case}.ome.zarr/review/${file}`);
const isPicture = (file) => /\.(png|jpe?g)$/.test(file);
const link = (name) => make("a", { href: `#case=${encoded(name)}` }, name);
const pageLink = (row) => (row.page ? make("a", { href: encoded(row.page), target: "_blank" }, make("b", {}, run.job === "plan" ? "Open the plan" : "Open its page")) : null);
const swatch = ([name, rgb]) => make("span", {}, make("span", { class: "swatch", style: `background: rgb(${rgb.map(Number)})` }), name);
const colourKey = (key) => make("div", { class: "key" }, key.map(swatch));

function status(row) {
  const [text, style] = STATES[row.attempt ?? row.state];
  if (style !== "good") return [text, style];
  return row.review.length ? ["to review", "alert"] : row.unusual.length ? ["outlier", "alert"] : [text, style];
}

const badge = (row) => make("span", { class: `badge ${status(row)[1]}` }, status(row)[0]);

function planes(row) {
  if (!row.state.startsWith("complete")) return null;
  const frame = make("div", { class: "planes" });
  whenSeen(frame, async () => {
    const details = await detailsOf(row);
    if (!details?.picture) return frame.remove();
    const letters = LETTERS.map(([letter, x, y]) => make("i", { style: `left: ${(100 * x) / 3}%; top: ${100 * y}%` }, letter));
    frame.append(make("img", { src: `data:image/jpeg;base64,${details.picture}`, alt: "Axial, coronal and sagittal planes" }), ...letters);
  });
  return frame;
}

function picture(row, file) {
  const missing = ({ target }) => target.replaceWith(`${file} is missing. The report must stay beside cases/.`);
  return make("a", { href: address(row, file), target: "_blank" }, make("img", { src: address(row, file), alt: file, error: missing }));
}

// One of the case's tables. If its rows have pictures, that of the chosen row is shown beside it.
function rowsOf(row, [name, packed], chosen) {
  const [[rows, columns], pane] = [unpack(packed), make("div", { class: "pane" })];
  if (!rows.some((entry) => entry.picture)) return [make("h3", {}, titled(name)), table(rows, columns, { size: 25 })];
  const open = (entry, _, line) => {
    for (const other of grid.querySelectorAll("tbody tr")) other.setAttribute("aria-current", other === line);
    pane.replaceChildren(entry.picture ? picture(row, entry.picture) : "This row has no picture.");
  };
  const grid = table(rows, columns, { size: rows.length, open });
  const first = Math.max(rows.findIndex((entry) => chosen && entry.picture === chosen), 0);
  const line = grid.querySelectorAll("tbody tr")[first];
  open(rows[first], rows, line);
  requestAnimationFrame(() => (line.closest(".scroll").scrollTop = line.offsetTop - 200));
  return [make("h3", {}, titled(name), make("span", { class: "faint" }, " · choose a row to see it")), make("div", { class: "beside" }, pane, grid)];
}

function caseBody(row, details, chosen) {
  const { files = [], tables = [], key = [] } = details ?? {};
  const inRows = new Set(tables.flatMap(([, packed]) => unpack(packed)[0].map((entry) => entry.picture)));
  const open = (file, content) => make("a", { href: address(row, file), target: "_blank" }, content);
  const scenes = files.filter((file) => file.endsWith(".html")).map((file) => open(file, make("b", {}, `3-D ${heading(file.slice(0, -5))}`)));
  const others = files.filter((file) => !isPicture(file) && !file.endsWith(".html")).map((file) => open(file, file));
  const gallery = files.filter((file) => isPicture(file) && !inRows.has(file)).map((file) => make("figure", {}, picture(row, file)));
  const finding = (style) => (text) => (text ? make("p", { class: `finding ${style}` }, text) : null);
  const facts = measures.filter(([title, value]) => title !== "verdict" && isFilled(value(row)));
  const withPictures = ([, packed]) => packed.keys.includes("picture");
  return [
    finding("stop")(row.reason && `${row.reason}. ${row.remedy ?? ""}`),
    finding("")(row.attempt && "The result below is from an earlier run."),
    [...row.review, ...row.unusual.map((what) => `Outlier: ${what}`)].map(finding("alert")),
    finding("")(row.columns.verdict),
    details ? null : partsMissing(),
    make("div", { class: "links" }, pageLink(row), scenes, others),
    colourKey(key),
    tables.filter(withPictures).map((entry) => rowsOf(row, entry, chosen)),
    gallery.length ? make("div", { class: "gallery" }, gallery) : null,
    details?.picture ? [make("h3", {}, "Axial, coronal and sagittal"), planes(row)] : null,
    tables.filter((entry) => !withPictures(entry)).map((entry) => rowsOf(row, entry)),
    make("h3", {}, "Facts"),
    make("dl", {}, facts.map(([title, value, render]) => make("div", {}, make("dt", {}, title), make("dd", {}, render?.(row) ?? show(value(row)))))),
    row.notes.length ? [make("h3", {}, "Notes"), row.notes.map((note) => make("p", {}, note))] : null,
    make("h3", {}, "Source"),
    foldersOf(row),
  ];
}

let opened = null;

// `among` are the cases that Previous and Next go through. `chosen` is the picture of the row to show first.
async function openCase(row, among = ordered, chosen = null) {
  const [at, request] = [among.indexOf(row), (opened = {})];
  const details = await detailsOf(row);
  if (opened !== request) return;
  opened.step = (by) => among[at + by] && openCase(among[at + by], among);
  const step = (title, by) => Object.assign(make("button", { click: () => opened.step(by) }, title), { disabled: !among[at + by] });
  const place = make("span", { class: "faint" }, `${counted(at + 1)} of ${counted(among.length)}`);
  const close = make("button", { click: () => dialog.close() }, "Close");
  const header = make("header", {}, make("h2", {}, row.case), badge(row), place, step("← Previous", -1), step("Next →", 1), close);
  dialog.replaceChildren(header, make("div", {}, caseBody(row, details, chosen)));
  if (!dialog.open) dialog.showModal();
  dialog.focus();
  dialog.scrollTop = 0;
  history.replaceState(null, "", `#case=${encoded(row.case)}`);
}

function followAddress() {
  const row = location.hash.startsWith("#case=") && cases.find((row) => `#case=${encoded(row.case)}` === location.hash);
  if (row) openCase(row);
  else dialog.close();
}

addEventListener("hashchange", followAddress);
dialog.addEventListener("close", () => !dialog.open && location.hash.startsWith("#case=") && history.replaceState(null, "", "#"));
dialog.addEventListener("keydown", (event) => {
  const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (by && !event.altKey && !event.target.closest("input")) opened.step?.(by);
});
