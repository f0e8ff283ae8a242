// A list of watches. Finding them takes a scan of all, so it is loaded only when asked for.

import { get } from "./api.js";
import { fromWire, toWire } from "./bytes.js";
import { el } from "./dom.js";
import { count } from "./format.js";
import { live } from "./live.js";
import { badge, button, empty, note, section, table } from "./parts.js";
import { clientLink, keyLink, keyName } from "./text.js";

const noEnd = "%00";

// prefixEnd is the range end of the keys that start with a prefix.
function prefixEnd(prefix) {
  const bytes = fromWire(prefix);
  const last = bytes.findLastIndex((byte) => byte < 0xff);
  return last < 0 ? noEnd : toWire([...bytes.slice(0, last), bytes[last] + 1]);
}

function range({ key, range_end: end }) {
  if (!end) return keyLink("key", key);
  if (end === noEnd && (key === noEnd || !key)) return "every key";
  if (end === prefixEnd(key)) return [keyLink("keys", key), " ", badge("prefix")];
  return [keyName(key), el("span", { class: "quiet" }, end === noEnd ? " onwards" : " up to "), end !== noEnd && keyName(end)];
}

// watchesSection takes the parameters of api/watches, and what to say if there is no watch.
export function watchesSection(signal, heading, parameters, none) {
  const columns = [
    !parameters.client && { head: "Client", cell: (watch) => clientLink(watch.client) },
    { head: "Keys", cell: range },
    { head: "At revision", kind: "number minor", cell: (watch) => count(watch.revision) },
  ].filter(Boolean);
  const list = live(signal, {
    load: (during) => get("watches", parameters, during),
    render: ({ rows, truncated }) => [
      rows.length ? table(columns, rows) : empty(none),
      truncated && note(`These are ${rows.length} of them. "caddy etcd watches" lists more.`),
    ],
  });
  return section("watches", heading, button("Refresh", list.reload), list);
}
