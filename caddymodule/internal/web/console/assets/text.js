// Shows text that clients have chosen. What would be invisible, or would move other text, is
// written as an escape, in a colour of its own.

import { address } from "./address.js";
import { hex, isCut, toWire, wireText } from "./bytes.js";
import { el } from "./dom.js";

const hidden = String.raw`[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}]`;
const inName = new RegExp(`(${hidden}+)`, "u");
const inBlock = new RegExp(`((?:(?![\\n\\t])${hidden})+)`, "u");
const short = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };

function escape(char) {
  const code = char.codePointAt(0);
  if (code < 0x80 || (code >= 0xdc80 && code <= 0xdcff)) return short[char] ?? `\\x${hex(code & 0xff, 2)}`;
  return `\\u{${hex(code, 4)}}`;
}

const marked = (text, pattern) =>
  text.split(pattern).map((part, i) => (i % 2 ? el("span", { class: "escape" }, Array.from(part, escape).join("")) : part));

// block keeps line breaks and tabs.
export const block = (text) => marked(text, inBlock);

export const inline = (text) => marked(text, inName);

// plain is inline for where there can be no element, such as a title.
export const plain = (text) => inline(text).map((part) => part.textContent ?? part).join("");

// name prefers to break a line after a slash.
export const name = (text) => el("code", {}, text.split(/(?<=.\/)/).map((step, i) => [i > 0 && el("wbr"), inline(step)]));

export const keyName = (wire) => name(wireText(wire));

// keyLink leads to a key or, in the views "keys" and "tail", to a prefix. It may show only a part.
export function keyLink(view, wire, shown = wire) {
  if (isCut(wire)) return el("span", { title: "Too long for the console. Use etcdctl." }, keyName(shown));
  return el("a", { href: address(view, view === "key" ? { key: wire } : { prefix: wire }) }, keyName(shown));
}

// The proxy's own watches have a client that is no account, and whose name has no kind.
export const clientLink = (client) =>
  client.includes(":") ? el("a", { href: address("client", { name: toWire(client) }) }, name(client)) : name(client);
