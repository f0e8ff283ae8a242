// Keeps a part of a view up to date, and shows that it is loading or has failed.

import { el, patch } from "./dom.js";

export const interval = 2000;

// sleep ends early with signal. If it is given no time, it ends only then.
export function sleep(milliseconds, signal) {
  return new Promise((resolve) => {
    const timer = milliseconds && setTimeout(wake, milliseconds);
    function wake() {
      clearTimeout(timer);
      signal.removeEventListener("abort", wake);
      resolve();
    }
    signal.addEventListener("abort", wake);
    if (signal.aborted) wake();
  });
}

// shown waits while the tab is hidden, and reports whether signal is still live.
export async function shown(signal) {
  while (document.hidden && !signal.aborted) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
  return !signal.aborted;
}

// explain returns what to show for an error.
export function explain(error) {
  return el("p", { class: error.status === 404 ? "empty" : "notice", role: "alert" }, error.message, error.passing && " This page keeps trying.");
}

// live returns a node that shows render(await load(signal)) until signal ends.
//
// It loads again `every` so many milliseconds, if that is given, and after a failure that may pass.
// `every` may be a function of how long the load took. The node's reload() loads at once, and its
// redraw() renders the last answer again.
export function live(signal, { load, render, every, waiting = "Loading…" }) {
  const status = el("div", {}, el("p", { class: "empty loading" }, waiting));
  const content = el("div");
  const node = el("div", { "aria-busy": "true" }, status, content);
  let answer;
  let round = new AbortController();
  node.redraw = () => patch(content, answer && render(answer));
  node.reload = () => {
    node.setAttribute("aria-busy", "true");
    round.abort();
  };

  async function once(during) {
    const began = performance.now();
    let failure;
    const fresh = await load(during).catch((error) => void (failure = error));
    if (during.aborted) return;
    if (!failure?.passing) answer = fresh;
    patch(status, failure && explain(failure));
    content.classList.toggle("stale", Boolean(failure));
    node.redraw();
    node.removeAttribute("aria-busy");
    const pause = typeof every === "function" ? every(performance.now() - began) : every;
    await sleep(failure?.passing ? (pause ?? interval) : pause, during);
  }

  (async () => {
    while (await shown(signal)) {
      round = new AbortController();
      await once(AbortSignal.any([signal, round.signal]));
    }
  })();
  return node;
}
