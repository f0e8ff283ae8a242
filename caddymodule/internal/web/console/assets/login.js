// The form for an etcd login.

import { post } from "./api.js";
import { el, patch } from "./dom.js";
import { note, title } from "./parts.js";

export function loginView(loggedIn) {
  const user = el("input", { name: "user", required: true, autocomplete: "username", autocapitalize: "none", spellcheck: "false" });
  const password = el("input", { name: "password", type: "password", autocomplete: "current-password" });
  const submit = el("button", { class: "primary" }, "Log in");
  const status = el("p", { class: "bad", role: "alert" });

  async function onsubmit(event) {
    event.preventDefault();
    submit.disabled = true;
    try {
      await post("login", {}, { user: user.value, password: password.value });
      loggedIn();
    } catch (error) {
      patch(status, error.message);
      password.select();
    }
    submit.disabled = false;
  }

  const form = el("form", { class: "login", method: "post", onsubmit },
    title("Log in"),
    note("Use your etcd user. You will see the keys that it may read, and with the root role everything else."),
    !isSecureContext && el("p", { class: "notice" }, "This page has no TLS, so your password would cross the network in the clear."),
    el("label", {}, "User", user), el("label", {}, "Password", password), submit, status);
  form.say = (text) => patch(status, text);
  return form;
}
