// A small chart over time, with its latest values as text.

import { el } from "./dom.js";

const width = 300;
const height = 100;
const shortest = 30_000;

// ceiling rounds up to 1, 2 or 5 times a power of ten.
function ceiling(n) {
  const power = 10 ** Math.floor(Math.log10(n));
  return power * [1, 2, 5, 10].find((step) => step * power >= n);
}

// runs returns the stretches of points that have a field.
function runs(points, field) {
  const all = [[]];
  for (const point of points) {
    if (point[field] === undefined) all.push([]);
    else all.at(-1).push(point);
  }
  return all.filter((run) => run.length);
}

// chart draws series of { field, label, tone }. The first is filled. The scale goes up to `least` at least.
export function chart(points, { heading, series, format, least }) {
  const latest = points.at(-1);
  const span = Math.max(shortest, latest.time - points[0].time);
  const top = ceiling(Math.max(least, ...series.flatMap(({ field }) => points.map((point) => 1.05 * (point[field] ?? 0)))));
  const x = (point) => (width * (1 - (latest.time - point.time) / span)).toFixed(1);

  const paths = series.map(({ field, tone = "" }, i) => {
    const drawn = runs(points, field).map((run) => {
      // A line of no length is drawn as a dot.
      const line = `M${run.map((point) => `${x(point)},${(height * (1 - point[field] / top)).toFixed(1)}`).join("L")}h0`;
      return { line, area: `${line}V${height}H${x(run[0])}Z` };
    });
    return [
      i === 0 && el("path", { class: "area", d: drawn.map((run) => run.area).join("") }),
      el("path", { class: `line ${tone}`, d: drawn.map((run) => run.line).join("") }),
    ];
  });
  const readings = series.map(({ field, label, tone = "" }, i) => (i === 0 || latest[field] !== undefined) &&
    el("span", { class: i ? `second ${tone}` : "first" }, el("b", {}, latest[field] === undefined ? "–" : format(latest[field])), ` ${label}`));
  const ago = span < 100_000 ? `${Math.round(span / 1000)} s` : `${Math.round(span / 60_000)} min`;

  return el("figure", { class: "chart" },
    el("figcaption", {}, el("span", { class: "quiet" }, heading), el("span", { class: "readings" }, readings)),
    el("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none", "aria-hidden": "true" }, paths.reverse()),
    el("div", { class: "axis", "aria-hidden": "true" }, el("span", {}, `last ${ago}`), el("span", {}, `0 to ${format(top)}`)));
}
