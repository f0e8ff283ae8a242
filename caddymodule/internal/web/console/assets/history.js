// A key's changes, newest first, each with its difference from the one before.

import { address } from "./address.js";
import { get } from "./api.js";
import { fromBase64 } from "./bytes.js";
import { diff } from "./diff.js";
import { el } from "./dom.js";
import { count, size } from "./format.js";
import { live } from "./live.js";
import { badge, button, empty, note, section } from "./parts.js";
import { bestForm, write } from "./value.js";

// One press reads on through so many answers that have no change in them.
const searches = 10;
const maxChanges = 200;

// formOf suits both values: hex if either is binary, and JSON only if both are.
function formOf(values) {
  const forms = new Set(values.filter((bytes) => bytes.length).map(bestForm));
  return forms.has("hex") ? "hex" : forms.has("text") || !forms.size ? "text" : "json";
}

function difference(change, older) {
  if (change.deleted) return null;
  const known = change.version > 1 && older;
  const values = [known ? older.value : "", change.value].map((value) => fromBase64(value));
  const form = formOf(values);
  const [before, after] = values.map((bytes) => (bytes.length ? write(bytes, form) : ""));
  const cut = change.size > values[1].length || (known && older.size > values[0].length);
  if (before === after) {
    const same = form === "json" && older?.value !== change.value ? "Only white space has changed." : "The value is the same.";
    return note(cut ? `The first ${size(values[1].length)} are the same.` : known ? same : "The value is empty.");
  }
  return [
    change.version > 1 && !older && note("The value before it is not at hand, so this is all of it."),
    diff(before, after, form),
    cut && note("Only the start of a large value is compared."),
  ];
}

function entry(key, change, older) {
  const revision = `Revision ${count(change.revision)}`;
  return el("li", {},
    el("div", { class: "change" },
      change.deleted ? el("b", {}, revision) : el("a", { href: address("key", { key, revision: change.revision }) }, revision),
      change.deleted ? badge("deleted", "bad") : change.version === 1 ? badge("created", "good") : badge(`version ${count(change.version)}`),
      !change.deleted && el("span", { class: "quiet" }, size(change.size), change.lease && ` · lease ${change.lease}`)),
    difference(change, older));
}

// historySection starts at a revision, or at the latest if that is empty. Its reload() starts again.
export function historySection(signal, key, revision) {
  const first = () => ({ rows: [], next: revision });
  let read = first();

  async function load(during) {
    let page;
    for (let n = 0; n < searches && (!page || (page.next && !page.rows.length)); n++) {
      page = await get("history", { key, revision: page?.next ?? read.next }, during);
    }
    during.throwIfAborted();
    read = { ...page, rows: [...read.rows, ...page.rows] };
    return read;
  }

  function render({ rows, next, compacted }) {
    // The last change waits for the next answer, which has the value to compare it with.
    const shown = next && rows.length > 1 && rows.at(-1).version > 1 ? rows.slice(0, -1) : rows;
    const end = compacted ? `etcd has compacted what came before revision ${count(compacted)}.` : "That is all of its history.";
    const onwards = rows.length < maxChanges
      ? button("Look further back", list.reload)
      : el("a", { class: "button", href: address("key", { key, revision: rows.at(-1).revision }) }, "Go on from here");
    if (!rows.length && !next) return empty(compacted ? `No change is known. ${end}` : "This key has never existed. Check its spelling in the tree.");
    return [
      el("ol", { class: "history" }, shown.map((change, i) => entry(key, change, rows[i + 1]))),
      next ? el("p", { class: "actions start" }, onwards, el("span", { class: "quiet" }, `Read back to revision ${count(next + 1)}.`)) : note(end),
    ];
  }

  const list = live(signal, { load, render });
  const node = section("history", "History", null, list);
  node.reload = () => {
    read = first();
    list.reload();
  };
  return node;
}
