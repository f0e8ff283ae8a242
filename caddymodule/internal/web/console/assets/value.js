// Writes a value as text, JSON or hex.

import { decode, hex } from "./bytes.js";

const deepest = 32;
const sample = 4096;
const jsonToken = /"(?:[^"\\]+|\\.)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s"{}[\],:]+/g;

function isJSON(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

// indent changes only white space. Parsing and printing would round large numbers, and drop repeated names.
function indent(json) {
  let depth = 0;
  const newline = (change) => "\n" + "  ".repeat(Math.min(deepest, (depth += change)));
  return json.match(jsonToken).map((token) => {
    if (token === "{" || token === "[") return token + newline(1);
    if (token === "}" || token === "]") return newline(-1) + token;
    if (token === ",") return token + newline(0);
    return token === ":" ? ": " : token;
  }).join("");
}

function dump(bytes) {
  const lines = [];
  for (let at = 0; at < bytes.length; at += 16) {
    const row = [...bytes.subarray(at, at + 16)];
    const letters = row.map((byte) => (byte >= 0x20 && byte < 0x7f ? String.fromCharCode(byte) : "."));
    lines.push(`${hex(at, 6)}  ${row.map((byte) => hex(byte, 2)).join(" ").padEnd(47)}  ${letters.join("")}`);
  }
  return lines.join("\n");
}

// bestForm is the one to use until the visitor chooses.
export function bestForm(bytes) {
  // A sample may end in up to three bytes of a character.
  const start = bytes.length > sample ? decode(bytes.subarray(0, sample)).slice(0, -3) : decode(bytes);
  if (/[\0\p{Cs}]/u.test(start)) return "hex";
  return /^\s*[{[]/.test(start) && isJSON(decode(bytes)) ? "json" : "text";
}

// write returns undefined for JSON of a value that is none.
export function write(bytes, form) {
  if (form === "hex") return dump(bytes);
  const text = decode(bytes);
  if (form !== "json") return text;
  return isJSON(text) ? indent(text) : undefined;
}
