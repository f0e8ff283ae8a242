// Shows the lines in which two texts differ.

import { el } from "./dom.js";
import { plural } from "./format.js";
import { block } from "./text.js";

// Past maxCells, the longest common subsequence is not looked for, and all between the common ends counts as changed.
const maxCells = 1_000_000;
const maxLines = 200;
const context = 2;

// commonEnds counts the items that two lists share at their start and, apart from those, at their end.
function commonEnds(a, b) {
  const most = Math.min(a.length, b.length);
  let start = 0;
  let end = 0;
  while (start < most && a[start] === b[start]) start++;
  while (start + end < most && a.at(-1 - end) === b.at(-1 - end)) end++;
  return [start, end];
}

const signed = (sign, lines) => lines.map((text) => ({ sign, text }));

function align(a, b) {
  if (a.length * b.length > maxCells) return [...signed("-", a), ...signed("+", b)];
  // common[i][j] is the length of the longest subsequence of both a from i and b from j.
  const common = Array.from({ length: a.length + 1 }, () => new Uint16Array(b.length + 1));
  for (let i = a.length - 1; i >= 0; i--) {
    for (let j = b.length - 1; j >= 0; j--) {
      common[i][j] = a[i] === b[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
    }
  }
  const lines = [];
  let [i, j] = [0, 0];
  while (i < a.length && j < b.length) {
    if (a[i] === b[j]) {
      lines.push({ sign: " ", text: a[i++] });
      j++;
    } else if (common[i + 1][j] >= common[i][j + 1]) lines.push({ sign: "-", text: a[i++] });
    else lines.push({ sign: "+", text: b[j++] });
  }
  return [...lines, ...signed("-", a.slice(i)), ...signed("+", b.slice(j))];
}

function compare(before, after) {
  const [a, b] = [before, after].map((text) => (text ? text.split("\n") : []));
  const [start, end] = commonEnds(a, b);
  const middle = (lines) => lines.slice(start, lines.length - end);
  return [...signed(" ", a.slice(0, start)), ...align(middle(a), middle(b)), ...signed(" ", a.slice(a.length - end))];
}

// stress marks the words of a line that are not in the line which it replaces, or is replaced by.
function stress(text, other) {
  if (other === undefined) return block(text);
  const [own, others] = [text, other].map((line) => line.match(/\w+|./gsu) ?? []);
  const [start, end] = commonEnds(own, others);
  const part = (from, to) => block(own.slice(from, to).join(""));
  return [part(0, start), el("mark", {}, part(start, own.length - end)), part(own.length - end)];
}

// counterpart finds that other line, if one line alone was replaced by one.
function counterpart(lines, i) {
  const first = lines[i].sign === "-" ? i : i - 1;
  const signs = [-1, 0, 1, 2].map((offset) => lines[first + offset]?.sign ?? " ").join("");
  return signs === " -+ " ? lines[first === i ? i + 1 : first].text : undefined;
}

export function diff(before, after, form) {
  const lines = compare(before, after);
  const near = (i) => lines.slice(Math.max(0, i - context), i + context + 1).some((line) => line.sign !== " ");
  const gap = (text) => el("span", { class: "gap" }, text);
  const rows = [];
  for (let i = 0; i < lines.length; i++) {
    if (rows.length >= maxLines) {
      rows.push(gap(`${plural(lines.length - i, "more line")}; open the revision to see its value`));
      break;
    }
    const tag = { "-": "del", "+": "ins", " ": "span" }[lines[i].sign];
    if (near(i)) rows.push(el(tag, {}, stress(lines[i].text, counterpart(lines, i))));
    else if (i === 0 || near(i - 1)) rows.push(gap("…"));
  }
  return el("pre", { class: `diff ${form}` }, rows);
}
