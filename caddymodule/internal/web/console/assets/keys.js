// The tree of keys under a prefix. Sizes take a scan, and are loaded when asked for. Heat is polled.

import { address } from "./address.js";
import { get } from "./api.js";
import { isCut, toWire, wireText } from "./bytes.js";
import { el } from "./dom.js";
import { count, plural, size } from "./format.js";
import { explain, interval, live } from "./live.js";
import { above, button, empty, meter, note, section, table, title, trail } from "./parts.js";
import { clientLink, keyLink, plain } from "./text.js";

const hotShown = 10;

const uses = (hot) => hot.reduce((sum, key) => sum + key.reads + key.writes, 0);

function finder(prefix) {
  const text = wireText(prefix);
  const input = el("input", { "aria-label": "Prefix or key", placeholder: "Prefix or key", value: plain(text) === text && text, autocapitalize: "none", spellcheck: "false" });
  function onsubmit(event) {
    event.preventDefault();
    location.hash = address("keys", { prefix: toWire(input.value) });
  }
  const openKey = () => (input.value ? (location.hash = address("key", { key: toWire(input.value) })) : input.focus());
  return el("form", { class: "finder", role: "search", onsubmit }, input, el("button", {}, "List"), button("Open key", openKey));
}

// tree returns a live node. hotKeys gives the latest of those under the prefix.
function tree(signal, prefix, hotKeys) {
  // opened has, for each prefix that is open, its children, or else the message to show for them.
  const opened = new Map();

  async function toggle(branch) {
    if (!opened.delete(branch)) {
      opened.set(branch, { message: note("Loading…") });
      node.redraw();
      const children = await get("keys", { prefix: branch }, signal).catch((error) => ({
        message: error.passing ? el("p", { class: "bad" }, error.message) : explain(error),
      }));
      if (opened.has(branch)) opened.set(branch, children);
    }
    node.redraw();
  }

  // rowsOf flattens what is open. Rendering uses up a node, so messages are copied.
  function rowsOf(parent, children, depth) {
    if (children.message) return [{ depth, message: children.message.cloneNode(true) }];
    const rows = children.rows.flatMap((child) => [
      { ...child, parent, depth },
      ...(!child.leaf && opened.has(child.prefix) ? rowsOf(child.prefix, opened.get(child.prefix), depth + 1) : []),
    ]);
    const rest = children.keys - children.rows.reduce((sum, child) => sum + child.keys, 0);
    return rest ? [...rows, { depth, message: note(`${plural(rest, "more key")}, in smaller entries. List a longer prefix to find them.`) }] : rows;
  }

  function nameCell({ prefix: path, parent, depth, leaf, message }) {
    const opens = !message && !leaf && !isCut(path);
    return el("div", { class: "branch" },
      Array.from({ length: depth }, () => el("span", { class: "indent" })),
      opens ? button("", () => toggle(path), { class: "toggle", "aria-expanded": String(opened.has(path)), "aria-label": `Keys under ${plain(wireText(path))}` }) : el("span", { class: "toggle" }),
      message ?? keyLink(leaf ? "key" : "keys", path, path.slice(parent.length) || path));
  }

  function render(top) {
    if (!top.keys) return empty(prefix ? "No key starts with this. List a shorter prefix, or open it as a key to see its history." : "There is no key to show yet. Put one with etcdctl, and refresh.");
    const hot = hotKeys();
    const allUses = uses(hot);
    const heat = (row) => {
      const n = uses(hot.filter(({ key }) => (row.leaf ? key === row.prefix : key.startsWith(row.prefix))));
      return n ? [count(n), meter(n / allUses, "warm")] : [el("span", { class: "zero" }, "–"), meter(0, "blank")];
    };
    const entry = (cell) => (row) => !row.message && cell(row);
    return table([
      { head: `${plural(top.keys, "key")}, ${size(top.bytes)}`, cell: nameCell },
      { head: "Keys", kind: "number minor", cell: entry((row) => !row.leaf && count(row.keys)) },
      { head: "Size", kind: "number metered", cell: entry((row) => [size(row.bytes), meter(row.bytes / top.bytes)]) },
      { head: "Heat", kind: "number metered", cell: entry(heat) },
    ], rowsOf(prefix, top, 0));
  }

  async function load(during) {
    const top = await get("keys", { prefix }, during);
    opened.clear();
    return top;
  }
  const node = live(signal, { load, render, waiting: "Adding up sizes… The first time takes some seconds for a million keys." });
  return node;
}

export function keysView({ parameters: { prefix = "" }, session, signal }) {
  let hot = [];
  const sizes = tree(signal, prefix, () => hot);
  async function load(during) {
    hot = (await get("hot", { prefix }, during)).rows;
    sizes.redraw();
    return hot;
  }
  const columns = [
    { head: "Key", cell: (key) => keyLink("key", key.key) },
    session.root && { head: "Mostly by", kind: "minor", cell: (key) => key.client && clientLink(key.client) },
    { head: "Reads", kind: "number", cell: (key) => count(key.reads) },
    { head: "Writes", kind: "number", cell: (key) => count(key.writes) },
  ].filter(Boolean);
  const render = (keys) => (keys.length ? table(columns, keys.slice(0, hotShown)) : empty("No key here has been used through this proxy in the last minute."));

  return [
    prefix && above("keys", "Keys", "prefix"),
    el("div", { class: "bar" }, title(prefix ? trail(prefix) : "Keys"), el("a", { class: "button", href: address("tail", { prefix }) }, "Live tail")),
    !session.root && note("Only the keys that etcd lets you read are shown and counted."),
    session.partial && note("Only the keys under this proxy's mirror_prefix are shown and counted."),
    finder(prefix),
    section("tree", "Largest first", button("Refresh", sizes.reload), sizes),
    section("hot", "Hottest", null,
      note("Heat is reads and writes through this proxy in the last 30 to 60 seconds. A range counts for its first key."),
      live(signal, { load, render, every: interval })),
  ];
}
