// The Overview: whether the proxy is ready, its traffic, and the members.

import { get } from "./api.js";
import { chart } from "./chart.js";
import { el } from "./dom.js";
import { count, duration, rate, size } from "./format.js";
import { interval, live } from "./live.js";
import { badge, empty, facts, note, section, table, title } from "./parts.js";
import { inline, name } from "./text.js";
import { points, record } from "./traffic.js";

// Asking the members takes a connection to each, so it is done seldom while all is well.
const membersInterval = 10_000;

const latencies = (of) => [{ field: `${of}99`, label: "p99" }, { field: `${of}50`, label: "median", tone: "muted" }];
const charts = [
  { heading: "Calls", format: rate, least: 10, series: [{ field: "calls", label: "a second" }, { field: "refused", label: "refused", tone: "bad" }] },
  { heading: "Events to watches", format: rate, least: 10, series: [{ field: "events", label: "a second" }] },
  { heading: "Watches", format: count, least: 10, series: [{ field: "watches", label: "open" }] },
  { heading: "Call latency", format: duration, least: 0.001, series: latencies("call") },
  { heading: "Write to event", format: duration, least: 0.001, series: latencies("event") },
  { heading: "Mirror's lag", format: duration, least: 1, series: [{ field: "lag", label: "behind" }] },
];

const remedies = {
  NOSPACE: "etcd refuses writes. Delete keys or compact, then run etcdctl defrag and etcdctl alarm disarm.",
  CORRUPT: "A member's data differs from the others'. Replace that member, then run etcdctl alarm disarm.",
};

function summary({ status, traffic }) {
  return [
    title(el("span", { class: `dot ${status.ready ? "good" : "bad"}` }), status.ready ? "Ready" : "Not ready"),
    el("div", { role: "status" },
      status.ready ? note("A client of this proxy would be served now.") : el("p", { class: "notice" }, inline(status.reason)),
      status.alarms.map((alarm) => el("p", { class: "notice" }, el("b", {}, `Alarm ${alarm}. `), remedies[alarm]))),
    facts([
      ["Revision", count(status.revision)],
      ["Compacted at", status.compact_revision ? count(status.compact_revision) : "never"],
      ["Clients", count(traffic.clients)],
      ["Watch streams", count(status.streams)],
      ["Leases", count(status.leases)],
      ["Alarms", status.alarms.join(", ") || (status.ready ? "none" : "none known")],
    ]),
    el("div", { class: "charts" }, charts.map((spec) => chart(points, spec))),
  ];
}

const memberColumns = [
  {
    head: "Name",
    kind: "member",
    cell: (m) => [
      el("b", {}, m.name ? inline(m.name) : "not started"), " ",
      m.leader && badge("leader", "accent"), m.learner && badge("learner"), m.current && badge("in use"),
    ],
  },
  {
    head: "Health",
    cell: (m) => [
      el("span", { class: m.healthy ? "good" : "bad" }, m.healthy ? "Healthy" : "Unhealthy"), " ",
      m.alarms.map((alarm) => badge(alarm, "bad")),
      m.reason && el("div", { class: "under" }, inline(m.reason)),
    ],
  },
  { head: "Client URL", kind: "minor", cell: (m) => (m.client_urls ?? []).map((url) => el("div", { class: "whole" }, name(url))) },
  { head: "ID", kind: "minor whole", cell: (m) => name(m.id) },
  { head: "Version", kind: "minor whole", cell: (m) => inline(m.version || "–") },
  { head: "Database", kind: "number", cell: (m) => (m.db_size ? size(m.db_size) : "–") },
  { head: "Used", kind: "number minor", cell: (m) => (m.db_size ? `${Math.round((100 * m.db_size_in_use) / m.db_size)}%` : "–") },
];

function memberTable({ members }) {
  if (!members.length) return empty("No member has answered yet. Check the endpoints in the Caddyfile.");
  return table(memberColumns, members.toSorted((a, b) => a.name.localeCompare(b.name)));
}

export function overviewView({ signal }) {
  let ready = true;
  const members = live(signal, {
    load: (during) => get("members", {}, during),
    render: memberTable,
    every: () => (ready ? membersInterval : interval),
    waiting: "Asking the members…",
  });
  async function load(during) {
    const overview = await get("overview", {}, during);
    record(overview);
    if (ready && !overview.status.ready) members.reload();
    ready = overview.status.ready;
    return overview;
  }
  return [live(signal, { load, render: summary, every: interval }), section("members", "Members", null, members)];
}
