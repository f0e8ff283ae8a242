// Keeps checking who the visitor is, and opens the view that the URL names.
//
// A view is on the page only while the proxy confirms the session. A hidden tab asks nothing, so it
// sets its view aside until the next answer. A page that is left drops its view, since the browser's
// back-forward cache would show it again as it was.

import { address, current } from "./address.js";
import { get, post } from "./api.js";
import { clientView } from "./client.js";
import { clientsView } from "./clients.js";
import { el } from "./dom.js";
import { keyView } from "./key.js";
import { keysView } from "./keys.js";
import { linkView, ticketIn } from "./link.js";
import { explain, interval, shown, sleep } from "./live.js";
import { loginView } from "./login.js";
import { overviewView } from "./overview.js";
import { button, empty, title } from "./parts.js";
import { tailView } from "./tail.js";
import { inline } from "./text.js";
import { forgetTraffic } from "./traffic.js";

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
// A way in takes what to do once the visitor has used it, and returns a node with say(text).
const waysIn = { login: loginView, link: linkView };

const sessionInterval = 500;
// sessionPatience is longer than the proxy waits for etcd's word on a session.
const sessionPatience = 6000;

const header = document.querySelector("header");
const main = document.querySelector("main");

// With a session there is a view: { tab, node }, and while it is set aside, its { scroll, focus }.
// Without one there may be a prompt: { needs, node, reason }.
let session = null;
let view = null;
let prompt = null;
let visit = new AbortController();
let checking = new AbortController();
// otherWindows is told when this one gets in or is shut out. They share its cookie.
let otherWindows;

const mayOpen = (tab) => session.root || tab === "keys";

function show(tab, node) {
  const links = Object.keys(tabs).filter((id) => session && mayOpen(id))
    .map((id) => el("a", { href: address(id), "aria-current": id === tab && "page" }, tabs[id]));
  header.replaceChildren(el("div", {},
    el("span", { class: "brand" }, "etcd console", session && el("span", { class: "quiet" }, " · ", inline(session.cluster))),
    session && el("nav", { "aria-label": "Views" }, links),
    (session?.user || session?.pass) && el("span", { class: "who" }, el("bdi", { class: "quiet" }, inline(session.user)), button("Log out", logOut))));
  main.replaceChildren(node);
  document.title = [tabs[tab], session?.cluster, "etcd console"].filter(Boolean).join(" · ");
}

function draw(signal) {
  if (!current().view) history.replaceState(null, "", address(session.root ? "overview" : "keys"));
  const { view: id, parameters } = current();
  const wanted = views.get(id);
  if (!wanted) return ["", title("No such view"), empty("Choose one above.")];
  if (!mayOpen(wanted.tab)) return ["", title("For the root role"), empty("Open Keys above, or log in as a user with that role.")];
  return [wanted.tab, wanted.draw({ parameters, session, signal })];
}

function open() {
  visit.abort();
  visit = new AbortController();
  const [tab, ...nodes] = draw(visit.signal);
  view = { tab, node: el("div", {}, nodes) };
  show(tab, view.node);
}

// drop forgets the session, and all that was loaded with it.
function drop() {
  visit.abort();
  session = view = prompt = null;
  forgetTraffic();
  show("", el("div"));
}

// setAside takes the view off the page, and shows a node in its place.
function setAside(standIn) {
  if (!view) return;
  if (view.node.isConnected) {
    view.node.querySelector("dialog")?.close();
    Object.assign(view, { scroll: scrollY, focus: document.activeElement });
  }
  main.replaceChildren(el("div", {}, standIn));
}

function putBack() {
  if (view.node.isConnected) return;
  main.replaceChildren(view.node);
  view.focus?.focus({ preventScroll: true });
  scrollTo(0, view.scroll);
}

const loading = () => el("p", { class: "empty loading" }, "Loading…");

function admitted(answer) {
  if (JSON.stringify(answer) !== JSON.stringify(session)) {
    drop();
    session = answer;
    open();
  }
  if (document.hidden) setAside(loading());
  else putBack();
}

// shutOut asks for a way in. The form is drawn once, so that later checks do not disturb the typing.
function shutOut({ needs, routine, message }, why) {
  const wasIn = Boolean(session);
  if (prompt?.needs !== needs) {
    drop();
    prompt = { needs, node: waysIn[needs](gotIn) };
    show("", el("div", {}, prompt.node));
    if (needs === "login") main.querySelector("input").focus();
  }
  const reason = routine ? "" : message;
  const news = why || (wasIn && "Your login has ended.");
  if (news || reason !== prompt.reason) prompt.node.say(reason || news);
  prompt.reason = reason;
  if (wasIn) otherWindows.postMessage("changed");
}

// unanswered leaves the figures on the page, where each view says that they are stale. Keys do
// not stay, as the login may have ended meanwhile.
function unanswered(error) {
  if (!session) {
    if (!prompt) show("", el("div", {}, title("The console cannot open"), explain(error)));
  } else if (!view.node.isConnected || view.tab === "keys") {
    setAside(explain(error));
  }
}

// keepChecking asks at once, even in a hidden tab, and then while the tab is shown. It takes what
// to say if the first answer is that the visitor is not in.
async function keepChecking(why) {
  checking.abort();
  checking = new AbortController();
  const { signal } = checking;
  do {
    let refusal;
    const answer = await get("session", {}, signal, sessionPatience).catch((error) => void (refusal = error));
    if (signal.aborted) return;
    if (answer) admitted(answer);
    else if (refusal.needs) shutOut(refusal, why);
    else if (refusal.passing) unanswered(refusal);
    else {
      // A server in front of the console has its own login, and that has ended.
      drop();
      return unanswered(refusal);
    }
    why = "";
    if (!document.hidden) await sleep(session ? sessionInterval : interval, signal);
  } while (await shown(signal));
}

function gotIn() {
  otherWindows.postMessage("changed");
  keepChecking("The browser did not keep the login. Allow cookies for this page.");
}

async function logOut() {
  try {
    await post("logout");
    drop();
    otherWindows.postMessage("changed");
    keepChecking();
  } catch (error) {
    main.prepend(el("p", { class: "notice", role: "alert" }, "You are still logged in. ", error.message));
  }
}

// followLink takes the ticket out of the URL before it uses it, and leaves hash in its place.
function followLink(ticket, hash) {
  history.replaceState(null, "", location.pathname + location.search + hash);
  checking.abort();
  post("enter", {}, { ticket }).then(gotIn, (error) => keepChecking(error.message));
}

addEventListener("hashchange", ({ oldURL }) => {
  const ticket = ticketIn(location.hash);
  if (ticket) return followLink(ticket, new URL(oldURL).hash);
  if (!session) return;
  open();
  if (document.hidden) setAside(loading());
  scrollTo(0, 0);
  main.querySelector("h1")?.focus({ preventScroll: true });
});
document.addEventListener("visibilitychange", () => document.hidden && setAside(loading()));
addEventListener("pagehide", () => {
  checking.abort();
  otherWindows.close();
  drop();
});

function start() {
  otherWindows = new BroadcastChannel(`etcd console ${location.pathname}`);
  otherWindows.onmessage = () => {
    // Even if the same user is in again, that may be with fewer rights.
    if (session) drop();
    keepChecking();
  };
  const ticket = ticketIn(location.hash);
  if (ticket) followLink(ticket, "");
  else keepChecking();
}
addEventListener("pageshow", ({ persisted }) => persisted && start());
start();
