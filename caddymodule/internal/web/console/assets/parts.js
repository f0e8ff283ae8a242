// Pieces that several views have.

import { address } from "./address.js";
import { el } from "./dom.js";
import { keyLink, keyName } from "./text.js";

export const title = (...children) => el("h1", { tabindex: -1 }, children);

export const empty = (...children) => el("p", { class: "empty" }, children);

export const note = (...children) => el("p", { class: "quiet" }, children);

export const badge = (text, tone = "") => el("span", { class: `badge ${tone}` }, text);

export const button = (text, onclick, attributes) => el("button", { type: "button", onclick, ...attributes }, text);

// section has a heading, with controls at its right.
export const section = (id, heading, controls, ...children) =>
  el("section", { id }, el("div", { class: "bar" }, el("h2", {}, heading), controls), children);

// facts takes pairs of a label and a value.
export const facts = (pairs) =>
  el("dl", { class: "facts" }, pairs.filter(Boolean).map(([label, value]) => el("div", {}, el("dt", {}, label), el("dd", {}, value))));

// table takes columns of { head, cell(row), kind, sort }. Kind is the cells' classes, such as "number",
// or "minor" for a column that a phone has no room for.
export function table(columns, rows) {
  const head = columns.map((c) => el("th", { scope: "col", class: c.kind, "aria-sort": c.sort }, c.head));
  const body = rows.map((row) => el("tr", {}, columns.map((c) => el("td", { class: c.kind }, c.cell(row)))));
  return el("div", { class: "scroll" }, el("table", {}, el("thead", {}, el("tr", {}, head)), el("tbody", {}, body)));
}

// meter draws a share from 0 to 1. It repeats a number beside it, so screen readers skip it.
export function meter(share, tone = "") {
  const width = `${share > 0 ? Math.max(3, 100 * Math.min(1, share)) : 0}%`;
  return el("svg", { class: `meter ${tone}`, "aria-hidden": "true" }, el("rect", { width, height: "100%" }));
}

// trail is a key or a prefix, in which each step leads to the keys under it.
export function trail(wire) {
  let prefix = "";
  const steps = (wire.match(/.[^/]*\/?/g) ?? []).map((step) => {
    prefix += step;
    return prefix === wire ? keyName(step) : keyLink("keys", prefix, step);
  });
  return el("span", { class: "trail" }, steps);
}

// above is the line over a title that leads back.
export const above = (view, label, what) => note(el("a", { href: address(view) }, label), ` · ${what}`);
