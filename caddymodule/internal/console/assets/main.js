// Finds out who the visitor is, and opens the view that the URL names.

import { address, current } from "./address.js";
import { get, post } from "./api.js";
import { clientView } from "./client.js";
import { clientsView } from "./clients.js";
import { el } from "./dom.js";
import { keyView } from "./key.js";
import { keysView } from "./keys.js";
import { explain, interval, shown, sleep } from "./live.js";
import { loginView } from "./login.js";
import { overviewView } from "./overview.js";
import { button, empty, title } from "./parts.js";
import { tailView } from "./tail.js";
import { inline } from "./text.js";

// A view takes { parameters, session, signal } and returns nodes. The signal ends when it is left.
const views = new Map([
  ["overview", { tab: "overview", draw: overviewView }],
  ["clients", { tab: "clients", draw: clientsView }],
  ["client", { tab: "clients", draw: clientView }],
  ["keys", { tab: "keys", draw: keysView }],
  ["key", { tab: "keys", draw: keyView }],
  ["tail", { tab: "keys", draw: tailView }],
]);
const tabs = { overview: "Overview", clients: "Clients", keys: "Keys" };

const header = document.querySelector("header");
const main = document.querySelector("main");
let session = null;
let visit = new AbortController();

const mayOpen = (tab) => session.root || tab === "keys";

function leave() {
  visit.abort();
  visit = new AbortController();
  return visit.signal;
}

function show(tab, nodes) {
  const links = Object.keys(tabs).filter((id) => session && mayOpen(id))
    .map((id) => el("a", { href: address(id), "aria-current": id === tab && "page" }, tabs[id]));
  header.replaceChildren(el("div", {},
    el("span", { class: "brand" }, "etcd console", session && el("span", { class: "quiet" }, " · ", inline(session.cluster))),
    session && el("nav", { "aria-label": "Views" }, links),
    session?.user && el("span", { class: "who" }, el("bdi", { class: "quiet" }, inline(session.user)), button("Log out", logOut))));
  main.replaceChildren(el("div", {}, nodes));
  document.title = [tabs[tab], session?.cluster, "etcd console"].filter(Boolean).join(" · ");
}

function open() {
  if (!session) return;
  const signal = leave();
  const { view: id, parameters } = current();
  if (!id) history.replaceState(null, "", address(session.root ? "overview" : "keys"));
  const view = views.get(current().view);
  if (!view) show("", [title("No such view"), empty("Choose one above.")]);
  else if (!mayOpen(view.tab)) show("", [title("For the root role"), empty("Open Keys above, or log in as a user with that role.")]);
  else show(view.tab, view.draw({ parameters, session, signal }));
}

// begin takes what to say if a login is needed.
async function begin(why) {
  const signal = leave();
  session = null;
  while (await shown(signal)) {
    try {
      session = await get("session", {}, signal);
      return open();
    } catch (error) {
      if (signal.aborted) return;
      if (error.status === 401) {
        show("", loginView(why, () => begin("The browser did not keep the login. Allow cookies for this page.")));
        return main.querySelector("input").focus();
      }
      show("", [title("The console cannot open"), explain(error), !error.passing && button("Log out", logOut)]);
      if (!error.passing) return;
      await sleep(interval, signal);
    }
  }
}

async function logOut() {
  try {
    await post("logout");
    begin();
  } catch (error) {
    main.prepend(el("p", { class: "notice", role: "alert" }, "You are still logged in. ", error.message));
  }
}

addEventListener("hashchange", () => {
  open();
  scrollTo(0, 0);
  main.querySelector("h1")?.focus({ preventScroll: true });
});
addEventListener("loggedout", () => {
  if (!session) return;
  session = null;
  leave();
  show("", loginView("etcd asks for a new login.", () => begin()));
  main.querySelector("input").focus();
});
begin();
