// A view's URL is #/<view>?<parameters>. Parameters are in wire form on both sides of these functions.

import { fromWire, toWire } from "./bytes.js";

// query leaves out parameters that are empty.
export function query(parameters = {}) {
  const pairs = Object.entries(parameters).filter(([, value]) => value);
  return pairs.length ? "?" + pairs.map((pair) => pair.join("=")).join("&") : "";
}

export const address = (view, parameters) => `#/${view}${query(parameters)}`;

export function current() {
  const [, view, rest] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const pairs = rest.split("&").map((pair) => pair.match(/^([^=]*)=?(.*)$/s));
  return { view, parameters: Object.fromEntries(pairs.map(([, name, value]) => [name, toWire(fromWire(value))])) };
}

// remember changes some parameters of the URL, and does not open the view again.
export function remember(changes) {
  const { view, parameters } = current();
  history.replaceState(null, "", address(view, { ...parameters, ...changes }));
}
