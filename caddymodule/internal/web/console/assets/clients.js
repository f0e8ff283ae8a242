// The list of clients. The server sorts and filters it, as there may be a million.

import { remember } from "./address.js";
import { get } from "./api.js";
import { toWire, wireText } from "./bytes.js";
import { el } from "./dom.js";
import { count, rate, size } from "./format.js";
import { interval, live } from "./live.js";
import { button, empty, note, table, title } from "./parts.js";
import { clientLink, keyLink } from "./text.js";

// scanPause leaves more time between scans that take long, so that they stay a small part of the proxy's work.
export const scanPause = (took) => Math.min(30_000, Math.max(interval, 40 * took));

const figure = (field, format) => (client) => el("span", { class: !client[field] && "zero" }, format(client[field]));

const columns = [
  { order: "name", label: "Client", cell: (c) => [clientLink(c.name), c.hot_key && el("div", { class: "under" }, "hot key ", keyLink("key", c.hot_key))] },
  { order: "rate", label: "Calls/s", kind: "number", cell: figure("rate", rate) },
  { order: "refused", label: "Refused", kind: "number", cell: (c) => el("span", { class: c.refused ? "bad" : "zero" }, count(c.refused)) },
  ...[
    ["calls", "Calls", count], ["writes", "Writes", count], ["watches", "Watches", count], ["leases", "Leases", count],
    ["streams", "Streams", count], ["connections", "Conns", count], ["bytes_in", "In", size], ["bytes_out", "Out", size],
  ].map(([order, label, format]) => ({ order, label, kind: "number", cell: figure(order, format) })),
];

export function clientsView({ parameters, signal }) {
  const chosen = { order: parameters.order || "rate", match: parameters.match ?? "" };
  function choose(changes) {
    Object.assign(chosen, changes);
    remember(changes);
    list.reload();
  }

  function render({ rows, truncated }) {
    if (!rows.length) {
      return empty(chosen.match ? "No client has that in its name. Names start with user:, cert: or ip:." : "No client has called this proxy yet. Point one at an etcd_proxy site.");
    }
    const sortable = columns.map((column) => ({
      ...column,
      head: button(column.label, () => choose({ order: column.order })),
      sort: column.order === chosen.order && (column.order === "name" ? "ascending" : "descending"),
    }));
    return [table(sortable, rows), truncated && note(`These are the first ${rows.length}. Filter, or sort by another column, to see others.`)];
  }

  const list = live(signal, { load: (during) => get("clients", chosen, during), render, every: scanPause });
  let typing;
  function oninput({ target }) {
    clearTimeout(typing);
    typing = setTimeout(() => signal.aborted || choose({ match: toWire(target.value) }), 250);
  }
  const filter = el("input", { type: "search", placeholder: "Filter by name", "aria-label": "Filter by name", value: wireText(chosen.match), oninput });
  return [
    el("div", { class: "bar" }, title("Clients"), filter),
    note("All that have called this proxy. Calls/s is over the last 30 to 60 seconds, and totals are since a client was first seen."),
    el("div", { id: "clients" }, list),
  ];
}
