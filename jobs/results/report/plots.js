// Scatter plots, and the outliers that they show.

const OUTLIER_SCORE = 3.5;
const median = (values) => Float64Array.from(values).sort()[values.length >> 1];

// A measure is [title, value of a case, least spread]. Its outliers, by the median absolute deviation, are noted on
// their cases. The least spread keeps a very uniform cohort from making outliers of trifles.
function noteOutliers(rows, [title, value, least]) {
  if (!least || rows.length < 5) return [];
  const middle = median(rows.map(value));
  const spread = Math.max(1.4826 * median(rows.map((row) => Math.abs(value(row) - middle))), least(middle));
  const odd = rows.filter((row) => Math.abs(value(row) - middle) > OUTLIER_SCORE * spread);
  for (const row of odd) row.unusual = [...new Set([...row.unusual, `${title} ${show(value(row))} (median ${show(middle)})`])];
  return odd;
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

// Cases that fall on one spot share a dot, which is an outlier's if there is one.
function scatter(title, cases, x, y) {
  const rows = cases.filter((row) => Number.isFinite(x[1](row)) && Number.isFinite(y[1](row)));
  if (!rows.length) return null;
  const [across, up] = [axis(rows.map(x[1]), 56, 430), axis(rows.map(y[1]), 226, 8)];
  const odd = new Set([...noteOutliers(rows, x), ...noteOutliers(rows, y)]);
  const [spots, grain] = [new Map(), rows.length > 2000 ? 5 : 1];
  for (const row of rows) {
    const spot = 1000 * Math.round(across.at(x[1](row)) / grain) + Math.round(up.at(y[1](row)) / grain);
    if (!odd.has(spots.get(spot))) spots.set(spot, row);
  }
  const dot = (row) => {
    const place = { cx: Math.round(across.at(x[1](row))), cy: Math.round(up.at(y[1](row))), r: 3.5 };
    const tip = make("title", {}, `${row.case}: ${show(x[1](row))}, ${show(y[1](row))}`);
    return make("circle", { ...place, class: odd.has(row) ? "alert" : "", click: () => openCase(row) }, tip);
  };
  const label = (text, attributes) => make("text", { "text-anchor": "middle", ...attributes }, text);
  const tick = (value) => String(+value.toPrecision(10));
  const plot = make(
    "svg",
    { viewBox: "0 0 440 262", role: "img", "aria-label": title },
    across.ticks.map((t) => make("g", { transform: `translate(${across.at(t)})` }, make("line", { y1: 8, y2: 226 }), label(tick(t), { y: 240 }))),
    up.ticks.map((t) => make("g", { transform: `translate(0 ${up.at(t)})` }, make("line", { x1: 56, x2: 430 }), label(tick(t), { x: 50, y: 4, "text-anchor": "end" }))),
    label(x[0], { x: 243, y: 257 }),
    label(y[0], { transform: "translate(11 117) rotate(-90)" }),
    [...spots.values()].sort((a, b) => odd.has(a) - odd.has(b)).map(dot),
  );
  const outliers = odd.size ? [" · ", make("a", { class: "alert", href: "#outliers" }, `outliers: ${counted(odd.size)}`)] : null;
  return make("figure", {}, make("h3", {}, title, outliers), plot);
}

function stageBars(stages) {
  if (!stages.length) return null;
  const longest = Math.max(...stages.map(([, seconds]) => seconds)) || 1;
  const bars = stages.map(([stage, seconds], n) =>
    make(
      "g",
      { transform: `translate(0 ${12 + n * 26})` },
      make("text", { y: 13 }, stage),
      make("rect", { x: 64, width: (300 * seconds) / longest + 1, height: 18 }),
      make("text", { x: 70 + (300 * seconds) / longest, y: 13 }, `${show(+(1000 * seconds).toPrecision(3))} ms`),
    ),
  );
  return make("figure", {}, make("h3", {}, "Mean time for each stage"), make("svg", { viewBox: "0 0 440 262" }, bars));
}
