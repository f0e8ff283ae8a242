// One key: its value, who watches it, and its history.

import { address, remember } from "./address.js";
import { get } from "./api.js";
import { fromBase64 } from "./bytes.js";
import { el } from "./dom.js";
import { count, size } from "./format.js";
import { historySection } from "./history.js";
import { live } from "./live.js";
import { above, button, empty, facts, note, section, title, trail } from "./parts.js";
import { block, name } from "./text.js";
import { bestForm, write } from "./value.js";
import { watchesSection } from "./watches.js";

const forms = { text: "Text", json: "JSON", hex: "Hex" };

export function keyView({ parameters: { key, revision, as }, session, signal }) {
  if (!key) return [above("keys", "Keys", "key"), title("No key"), empty("Choose one from the tree.")];
  let chosen = Object.hasOwn(forms, as) && as;

  function choose(form) {
    chosen = form;
    remember({ as: form });
    value.redraw();
  }

  function render(kv) {
    const bytes = fromBase64(kv.value);
    const form = chosen || bestForm(bytes);
    const text = write(bytes, form);
    const choices = Object.entries(forms).map(([id, label]) => button(label, () => choose(id), { "aria-pressed": String(id === form) }));
    return [
      facts([
        ["Size", size(kv.size)], ["Version", count(kv.version)], ["Mod revision", count(kv.revision)],
        ["Create revision", count(kv.created)], ["Lease", kv.lease ? name(kv.lease) : "none"],
      ]),
      section("value", "Value", el("div", { class: "choices", role: "group", "aria-label": "Show as" }, choices),
        !kv.size ? empty("The value is empty.")
          : text === undefined ? empty("This is not JSON. Choose Text or Hex.")
            : el("pre", { class: `value ${form}`, tabindex: 0 }, block(text)),
        bytes.length < kv.size && note(`This is the first ${size(bytes.length)}. Use etcdctl get for all of it.`)),
    ];
  }

  const value = live(signal, { load: (during) => get("key", { key, revision }, during), render });
  const history = historySection(signal, key, revision);
  const refresh = () => [value, history].forEach((part) => part.reload());
  return [
    above("keys", "Keys", revision ? `key at revision ${count(Number(revision))}` : "key"),
    el("div", { class: "bar" },
      title(trail(key)),
      revision ? el("a", { class: "button", href: address("key", { key }) }, "Latest") : button("Refresh", refresh)),
    value,
    session.root && watchesSection(signal, "Watched by", { key }, "Nobody watches this key through this proxy."),
    history,
  ];
}
