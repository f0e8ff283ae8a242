// Calls the routes under api/.

import { query } from "./address.js";

// A Refusal has a message for the visitor. Its status is 0 if there was no answer. If the visitor is
// not in, needs is "login" or "link", and routine says that nothing has gone wrong.
export class Refusal extends Error {
  constructor(status, message, { needs, routine } = {}) {
    super(message);
    Object.assign(this, { status, needs, routine });
  }

  // passing is whether the same request may work later.
  get passing() {
    return this.status === 0 || this.status === 429 || this.status >= 500;
  }
}

const noAnswer = () => new Refusal(0, "The proxy does not answer. Check that Caddy is running, and your connection to it.");

// patience is longer than the server works on a request, and than a tail is silent.
const patience = 40_000;

async function request(route, parameters, options) {
  const reply = await fetch(`api/${route}${query(parameters)}`, options).catch(() => Promise.reject(noAnswer()));
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => ({}));
  throw new Refusal(reply.status, body.error ?? `A server in front of the console answered ${reply.status}. Load the page again.`, body);
}

const json = (reply) => (reply.status === 204 ? null : reply.json().catch(() => Promise.reject(noAnswer())));

export const get = (route, parameters, signal, timeout = patience) =>
  request(route, parameters, { signal: AbortSignal.any([signal, AbortSignal.timeout(timeout)]) }).then(json);

export const post = (route, parameters, body) =>
  request(route, parameters, { method: "POST", body: JSON.stringify(body), signal: AbortSignal.timeout(patience) }).then(json);

// lines yields each line of an endless answer. It ends only by throwing.
export async function* lines(route, parameters, signal) {
  const reply = await request(route, parameters, { signal });
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const silence = setTimeout(() => reader.cancel(), patience);
    const { value } = await reader.read().catch(() => ({}));
    clearTimeout(silence);
    if (value === undefined) throw noAnswer();
    const whole = (rest + value).split("\n");
    rest = whole.pop();
    for (const line of whole.map((text) => JSON.parse(text))) {
      if (line.error) throw new Refusal(line.status, line.error);
      yield line;
    }
  }
}
