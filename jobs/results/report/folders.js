// Lead from a case to its source folders. Paths can identify patients, so the page holds none: it reads them from
// sources.csv, which only the owner can open. A browser lets a page read a file only once the user has chosen it.

const sources = { folders: null, problem: "" };
const TAG = /\b([0-9a-f]{8}) in sources\.csv/g;

// The rows of a CSV file of any size.
async function readRows(file, take) {
  const reader = file.stream().pipeThrough(new TextDecoderStream()).getReader();
  const cell = /("(?:[^"]|"")*"(?!")|[^",\r\n]*)(,|\r?\n)/y;
  let [rest, row] = ["", []];
  for (let piece; !(piece = await reader.read()).done; ) {
    const text = rest + piece.value;
    let end = (cell.lastIndex = 0);
    for (let found; (found = cell.exec(text)); end = cell.lastIndex) {
      row.push(found[1].startsWith('"') ? found[1].slice(1, -1).replaceAll('""', '"') : found[1]);
      if (found[2] !== ",") take(row.splice(0));
    }
    rest = text.slice(end);
  }
}

// Note the folders of each case, and the file behind each tag that a case's messages name.
async function readSources(file) {
  const [folders, tagged] = [new Map(), new Map()];
  for (const row of cases) {
    for (const [, tag] of [row.reason, ...row.review].join(" ").matchAll(TAG)) tagged.set(tag, [...(tagged.get(tag) ?? []), row]);
  }
  const note = (row, path) => row && folders.set(row, (folders.get(row) ?? new Set()).add(path));
  let header;
  await readRows(file, (cells) => {
    header ??= cells;
    const [name = "", path = "", tag] = ["case", "file", "tag"].map((key) => cells[header.indexOf(key)]);
    if (cells === header || !path) return;
    note(byName.get(name) ?? byName.get(name.replace(/^'/, "")), path.slice(0, path.lastIndexOf("/") + 1));
    for (const row of tagged.get(tag) ?? []) note(row, path);
  });
  sources.folders = folders.size ? folders : null;
  sources.problem = folders.size ? "" : "That file lists none of these cases. Choose the sources.csv beside this report.";
  for (const place of document.querySelectorAll(".folders")) place.dispatchEvent(new Event("refresh"));
}

const chooser = make("input", { type: "file", accept: ".csv", hidden: "", change: () => chooser.files[0] && readSources(chooser.files[0]) });
const encoded = (path) => path.toWellFormed().split("/").map(encodeURIComponent).join("/");

// The deepest folder that holds all of some paths.
function commonFolder(paths) {
  const shared = paths.reduce((found, path) => {
    while (!path.startsWith(found)) found = found.slice(0, -1);
    return found;
  });
  return shared.slice(0, shared.lastIndexOf("/") + 1);
}

// Links to all of a case's folders or, if `isBrief`, one short link to the folder that holds them.
function foldersOf(row, isBrief = false) {
  const linkTo = (path) => {
    const name = isBrief ? path.replace(/^.+?(\/[^/]+\/[^/]+\/)$/, "…$1") : path;
    return make("div", { class: "long" }, make("a", { href: `file://${encoded(path)}`, target: "_blank", title: path }, name));
  };
  const content = () => {
    if (!sources.folders) {
      const title = "Choose the sources.csv beside this report. It is read on this computer, and nothing is kept.";
      return [make("button", { title, click: () => chooser.click() }, "Find in sources.csv…"), words(sources.problem, "alert")];
    }
    const paths = [...(sources.folders.get(row) ?? [])];
    return paths.length ? (isBrief ? [commonFolder(paths)] : paths).map(linkTo) : "not in sources.csv";
  };
  const place = make("div", { class: "folders", refresh: () => place.replaceChildren(make("div", {}, content())) }, content());
  return place;
}
