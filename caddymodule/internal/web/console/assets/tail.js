// The changes under a prefix, as they happen. The stream is closed while the tab is hidden or the tail is paused.

import { address } from "./address.js";
import { lines } from "./api.js";
import { decode, fromBase64 } from "./bytes.js";
import { el, patch } from "./dom.js";
import { clock, count, plural } from "./format.js";
import { explain, interval, shown, sleep } from "./live.js";
import { above, badge, button, empty, table, title, trail } from "./parts.js";
import { inline, keyLink } from "./text.js";

const maxRows = 200;

const columns = [
  { head: "Seen", kind: "minor quiet", cell: () => clock(new Date()) },
  { head: "Revision", kind: "quiet", cell: (change) => count(change.revision) },
  { head: "Key", cell: (change) => keyLink("key", change.key) },
  { head: "Value", cell: (change) => (change.deleted ? badge("deleted", "bad") : el("code", {}, preview(change))) },
];

function preview(change) {
  const bytes = fromBase64(change.value);
  return [inline(decode(bytes)), bytes.length < change.size && "…"];
}

export function tailView({ parameters: { prefix = "" }, signal }) {
  const state = el("p", { class: "quiet", role: "status" }, "Connecting…");
  const failure = el("div");
  const list = table(columns, []);
  const body = list.querySelector("tbody");
  const nothing = empty("No change yet. Each put and delete will show here, newest first.");

  function add(row) {
    nothing.remove();
    body.prepend(row);
    if (body.children.length > maxRows) body.lastChild.remove();
  }
  const remark = (text) => add(el("tr", { class: "remark" }, el("td", { colspan: columns.length }, text)));

  let connected = false;
  async function read(during) {
    let first = true;
    for await (const { changes = [], skipped } of lines("tail", { prefix }, during)) {
      if (first) {
        if (connected) remark("Changes made while the tail was stopped are not shown.");
        patch(state, el("span", { class: "dot good" }), "Live");
        patch(failure);
      }
      [first, connected] = [false, true];
      for (const change of changes) add(el("tr", {}, columns.map((c) => el("td", { class: c.kind }, c.cell(change)))));
      if (skipped) remark(`${plural(skipped, "change")} came too fast to show. Tail a longer prefix to see all.`);
    }
  }

  // follow reads until running ends, or until a refusal that will last.
  async function follow(running) {
    while (await shown(running)) {
      const hidden = new AbortController();
      const during = AbortSignal.any([running, hidden.signal]);
      document.addEventListener("visibilitychange", () => hidden.abort(), { signal: during });
      const error = await read(during).catch((thrown) => thrown);
      if (during.aborted) continue;
      hidden.abort();
      patch(state, el("span", { class: "dot bad" }), "Stopped");
      patch(failure, explain(error));
      if (!error.passing) return stop();
      await sleep(interval, running);
    }
  }

  let run;
  const control = button("", () => {
    if (run.signal.aborted) return start();
    stop();
    patch(state, el("span", { class: "dot" }), "Paused");
  });
  function start() {
    run = new AbortController();
    patch(control, "Pause");
    follow(AbortSignal.any([signal, run.signal]));
  }
  function stop() {
    run.abort();
    patch(control, "Resume");
  }
  start();

  return [
    above("keys", "Keys", "live tail"),
    el("div", { class: "bar" },
      title(prefix ? trail(prefix) : "All keys"),
      el("div", { class: "actions" }, el("a", { class: "button", href: address("keys", { prefix }) }, "Tree"), control)),
    state, failure, el("div", { id: "tail" }, list, nothing),
  ];
}
