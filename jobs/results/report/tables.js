"use strict";
// Elements, numbers, and tables that sort and filter.

// Strings become text nodes, so nothing from the data is ever parsed as HTML.
function make(tag, attributes, ...children) {
  const isSvg = ["svg", "g", "line", "circle", "rect", "text", "title"].includes(tag);
  const node = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child != null) node.append(child);
  return node;
}

const rounded = (value) => (Math.abs(value) < 1000 ? +value.toPrecision(4) : Math.round(value));
const show = (value) => String(typeof value === "number" ? rounded(value) : (value ?? ""));
const counted = (number) => number.toLocaleString("en");
const heading = (key) => key.replaceAll("_", " ");
const titled = (key) => heading(key).replace(/^./, (letter) => letter.toUpperCase());
const isFilled = (value) => value != null && value !== "";
const words = (text, style = "") => (text ? make("div", { class: `long clipped ${style}` }, text) : null);

// Writes a column's numbers with the same decimals: enough for three digits of a typical one, and none that all lack.
function aligned(values) {
  const numbers = values.filter((value) => typeof value === "number" && value).map(Math.abs).sort((a, b) => a - b);
  let decimals = Math.max(0, Math.min(6, 2 - Math.floor(Math.log10(numbers[numbers.length >> 1] ?? 1))));
  while (decimals && numbers.every((value) => +value.toFixed(decimals - 1) === +value.toFixed(decimals))) decimals--;
  return (value) => (typeof value === "number" && (!value || Math.abs(value) >= 10 ** (1 - decimals)) ? value.toFixed(decimals) : show(value));
}

// The rows of a table that page.py packed, as objects, and its columns. Empty columns are left out, and what to review
// follows the `leading` columns that name the row.
function unpack({ keys, rows }, leading = 1) {
  const column = (key) => [heading(key), (row) => row[key], key === "review" ? (row) => words(row.review, "alert") : null];
  const used = keys.filter((key, n) => key !== "picture" && rows.some((row) => isFilled(row[n])));
  if (used.includes("review")) used.splice(leading, 0, ...used.splice(used.indexOf("review"), 1));
  return [rows.map((row) => Object.fromEntries(keys.map((key, n) => [key, row[n]]))), used.map(column)];
}

// A column is [title, value of a row, cell of a row]. Only one page of rows is ever in the document.
// `text` gives the words of a row that the filter searches. `subsets` are [title, test of a row], to choose from.
// `open` is called with a row that was clicked, all rows in their present order, and the row's element.
function table(rows, columns, { size = 15, text, subsets = [], open } = {}) {
  const view = { page: 0, by: null, sign: 1, rows };
  const [body, count] = [make("tbody", {}), make("span", { class: "faint" })];
  const search = make("input", { type: "search", placeholder: "Filter", "aria-label": "Filter", input: refresh });
  const subset = make("select", { "aria-label": "Show", change: refresh }, subsets.map(([title]) => make("option", {}, title)));
  const styles = columns.map(([, value]) => (typeof value(rows.find((row) => isFilled(value(row))) ?? rows[0]) === "number" ? "number" : ""));
  const heads = columns.map(([title], n) => make("th", { class: styles[n] }, make("button", { click: () => sort(n) }, title)));
  const turn = (title, step) => make("button", { click: () => draw(view.page + step) }, title);
  const [previous, next] = [turn("Previous", -1), turn("Next", 1)];
  const order = new Intl.Collator("en", { numeric: true });

  function sort(n) {
    view.sign = view.by === n ? -view.sign : 1;
    view.by = n;
    heads.forEach((head) => head.removeAttribute("aria-sort"));
    heads[n].setAttribute("aria-sort", view.sign > 0 ? "ascending" : "descending");
    refresh();
  }

  function refresh() {
    const [word, isIn] = [search.value.toLowerCase(), subsets[subset.selectedIndex]?.[1] ?? (() => true)];
    const wordsOf = text ?? ((row) => columns.map(([, value]) => show(value(row))).join(" "));
    view.rows = rows.filter((row) => isIn(row) && (!word || wordsOf(row).toLowerCase().includes(word)));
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
    draw(0);
  }

  function line(row, formats) {
    const cells = columns.map(([, value, render], n) => {
      const content = render ? render(row) : formats[n](value(row));
      return make("td", { class: typeof content === "string" && content.length > 30 ? "long" : styles[n] }, content);
    });
    if (!open) return make("tr", {}, cells);
    const choose = (event) => {
      if (event.target.closest("a[target], button") || String(getSelection())) return;
      event.preventDefault();
      open(row, view.rows, event.currentTarget);
    };
    return make("tr", { class: "leads", tabindex: 0, click: choose, keydown: (event) => event.key === "Enter" && choose(event) }, cells);
  }

  function draw(page) {
    const [first, shown] = [page * size, view.rows.slice(page * size, (page + 1) * size)];
    [view.page, previous.disabled, next.disabled] = [page, page === 0, first + size >= view.rows.length];
    const formats = columns.map(([, value]) => aligned(shown.map(value)));
    body.replaceChildren(...shown.map((row) => line(row, formats)));
    scroller.scrollTop = 0;
    count.textContent = `${counted(shown.length ? first + 1 : 0)}–${counted(first + shown.length)} of ${counted(view.rows.length)}`;
  }

  const scroller = make("div", { class: "scroll" }, make("table", {}, make("thead", {}, make("tr", {}, heads)), body));
  const controls = make("div", { class: "controls" }, search, subsets.length > 1 ? subset : null, previous, next, count);
  draw(0);
  return make("div", {}, rows.length > size || text ? controls : null, scroller);
}
