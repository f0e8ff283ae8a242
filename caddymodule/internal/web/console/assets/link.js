// Says how to get a link, which is the way in while etcd's auth is off, and takes one that is pasted.

import { post } from "./api.js";
import { el, patch } from "./dom.js";
import { note, title } from "./parts.js";

// ticketIn takes a link or its fragment. It is undefined if that has no ticket.
export const ticketIn = (link) => link.trim().match(/^[^#]*#ticket=(\w+)$/)?.[1];

export function linkView(entered) {
  const link = el("input", { name: "link", required: true, autocomplete: "off", autocapitalize: "none", spellcheck: "false" });
  const status = el("p", { class: "bad", role: "alert" });

  function onsubmit(event) {
    event.preventDefault();
    const ticket = ticketIn(link.value);
    link.value = "";
    if (ticket) post("enter", {}, { ticket }).then(entered, (error) => form.say(error.message));
    else form.say("That is not such a link. Paste the whole line that the command prints.");
  }

  const form = el("form", { class: "login", method: "post", onsubmit },
    title("Log in with a link"),
    note("The console shows every key, and etcd's auth is off. Run this on the proxy's machine, and open the link that it prints:"),
    el("pre", { class: "value" }, "caddy etcd console"),
    note("In a checkout: ", el("code", {}, "go run ./xcaddy etcd console")),
    el("label", {}, "Or paste the link here", link), el("button", { class: "primary" }, "Open the console"), status);
  form.say = (text) => patch(status, text);
  return form;
}
