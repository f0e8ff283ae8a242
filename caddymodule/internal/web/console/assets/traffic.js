// Turns readings of the proxy's counters into points for charts. They are kept while the session lasts.

const span = 5 * 60_000;
// After a longer pause, a rate would be an average that hides what happened.
const longestStep = 10_000;

export const points = [];
let last;

export function forgetTraffic() {
  points.length = 0;
  last = undefined;
}

// quantile estimates a time among those that a histogram has gained. It is undefined if there are none.
function quantile(q, before, now) {
  const rank = q * (now.count - before.count);
  if (rank <= 0) return undefined;
  const counts = now.counts.map((n, i) => n - before.counts[i]);
  const i = counts.findIndex((n) => n >= rank);
  if (i < 0) return now.bounds.at(-1);
  const [low, below] = i ? [now.bounds[i - 1], counts[i - 1]] : [0, 0];
  return low + ((now.bounds[i] - low) * (rank - below)) / (counts[i] - below);
}

// record takes an answer of api/overview. A point lacks what cannot be told, which leaves a gap.
export function record({ time, traffic: now }) {
  const before = last;
  last = { ...now, time };
  const point = { time, lag: now.lag_seconds, watches: now.watches };
  const step = time - before?.time;
  if (step <= 0) points.length = 0;
  else if (step > longestStep) points.push({ time: time - 1 });
  // The counters start again with Caddy.
  else if (before && now.calls >= before.calls && now.events >= before.events) {
    for (const name of ["calls", "refused", "events"]) point[name] = (1000 * (now[name] - before[name])) / step;
    point.call50 = quantile(0.5, before.call_latency, now.call_latency);
    point.call99 = quantile(0.99, before.call_latency, now.call_latency);
    point.event50 = quantile(0.5, before.write_to_event, now.write_to_event);
    point.event99 = quantile(0.99, before.write_to_event, now.write_to_event);
  }
  points.push(point);
  while (points[0].time < time - span) points.shift();
}
