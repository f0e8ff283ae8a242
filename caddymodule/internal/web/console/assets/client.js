// One client: its counts, refusals, watches, leases and locks, and the way to disconnect it.

import { get, post, Refusal } from "./api.js";
import { wireText } from "./bytes.js";
import { scanPause } from "./clients.js";
import { el, patch } from "./dom.js";
import { count, plural, rate, size } from "./format.js";
import { explain, live } from "./live.js";
import { above, badge, button, empty, facts, note, section, table, title } from "./parts.js";
import { keyLink, keyName, name } from "./text.js";
import { watchesSection } from "./watches.js";

const reasons = {
  calls: "It made more calls a second than its limit allows.",
  writes: "It made more writes a second than its limit allows.",
  read_rate: "It read more bytes a second than its limit allows.",
  watches: "It asked for more watches than its limit allows.",
  quota: "Its namespace was over the quota.",
};

function summary(c) {
  const refusals = Object.entries(c.refusals).filter(([, times]) => times);
  return [
    facts([
      ["Calls a second", rate(c.rate)], ["Calls", count(c.calls)], ["Writes", count(c.writes)],
      ["In", size(c.bytes_in)], ["Out", size(c.bytes_out)], ["Connections", count(c.connections)],
      ["Streams", count(c.streams)], ["Watches", count(c.watches)], ["Leases", count(c.leases)],
      c.hot_key && ["Hot key", keyLink("key", c.hot_key)],
    ]),
    section("refusals", "Refusals", null, !refusals.length ? empty("None of its calls has been refused.") : table([
      { head: "Option", kind: "whole", cell: ([reason]) => name(reason) },
      { head: "Why", cell: ([reason]) => reasons[reason] },
      { head: "Times", kind: "number", cell: ([, times]) => count(times) },
    ], refusals)),
  ];
}

const leaseColumns = [
  { head: "Lease", kind: "whole", cell: (lease) => name(lease.id) },
  { head: "Left", kind: "number", cell: (lease) => `${count(lease.ttl)} s` },
  {
    head: "Locks",
    cell: (lease) => lease.locks.map((lock) => el("div", {}, keyName(lock.name), " ", lock.held ? badge("held", "good") : badge("waiting", "warm"))),
  },
  {
    head: "Keys",
    cell: ({ keys, key_count: all }) => [keys.map((key) => el("div", {}, keyLink("key", key))), all > keys.length && note(`and ${count(all - keys.length)} more`)],
  },
];

function leasesSection(signal, client) {
  const list = live(signal, {
    load: (during) => get("leases", { client }, during),
    render: ({ rows, truncated }) => [
      rows.length ? table(leaseColumns, rows) : empty("It keeps no lease alive through this proxy."),
      truncated && note(`These are ${rows.length} of them. "caddy etcd leases" lists more.`),
    ],
  });
  return section("leases", "Leases and locks", button("Refresh", list.reload), list);
}

// confirmation is a dialog that disconnects a client, and then gives report what to show.
function confirmation(client, report) {
  async function disconnect() {
    dialog.close();
    try {
      const { ended } = await post("disconnect", { client });
      report(el("p", { class: "notice done" }, `Ended ${plural(ended, "stream or waiting call", "streams and waiting calls")}.`));
    } catch (error) {
      report(error.passing ? el("p", { class: "notice" }, error.message) : explain(error));
    }
  }
  const dialog = el("dialog", { "aria-labelledby": "question" },
    el("h2", { id: "question" }, "Disconnect ", keyName(client), "?"),
    el("p", {}, "This ends its watches, keep-alive streams and waiting calls on this proxy. Most clients come back at once; to slow one down, give it a limit."),
    el("div", { class: "actions" }, button("Cancel", () => dialog.close(), { autofocus: true }), button("Disconnect", disconnect, { class: "danger" })));
  return dialog;
}

export function clientView({ parameters: { name: client }, signal }) {
  if (!client) return [above("clients", "Clients", "client"), title("No client"), empty("Choose one from the list.")];
  async function load(during) {
    const { rows } = await get("clients", { match: client, order: "name" }, during);
    const found = rows.find((row) => row.name === wireText(client));
    if (!found) throw new Refusal(404, "This proxy has no client of that name. It may be connected to another.");
    return found;
  }
  const outcome = el("div", { id: "outcome", role: "status" });
  const dialog = confirmation(client, (node) => patch(outcome, node));
  return [
    above("clients", "Clients", "client"),
    el("div", { class: "bar" }, title(keyName(client)), button("Disconnect…", () => dialog.showModal(), { id: "disconnect" })),
    outcome,
    live(signal, { load, render: summary, every: scanPause }),
    watchesSection(signal, "Watches", { client }, "It has no watch open."),
    leasesSection(signal, client),
    dialog,
  ];
}
