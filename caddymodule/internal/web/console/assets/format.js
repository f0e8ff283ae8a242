// Writes numbers for people.

const whole = new Intl.NumberFormat("en");
const rough = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

export const count = (n) => whole.format(n);

export const plural = (n, noun, nouns = noun + "s") => `${count(n)} ${n === 1 ? noun : nouns}`;

export const rate = (n) => count(n < 10 ? Math.round(10 * n) / 10 : Math.round(n));

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return power ? `${rough.format(bytes / 1024 ** power)} ${"KMGT"[power - 1]}iB` : `${bytes} B`;
}

export function duration(seconds) {
  return seconds < 1 ? `${rough.format(Math.round(1e5 * seconds) / 100)} ms` : `${rough.format(seconds)} s`;
}

export const clock = (date) => date.toLocaleTimeString("en-GB");
