// Keys and values are bytes. The page keeps a key or a name in its wire form, which is
// percent-encoded: that loses nothing, goes into a URL as it is, and has the prefixes of the key.

const strict = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });
const fromBinary = (binary) => new Uint8Array(binary.length).map((_, i) => binary.charCodeAt(i));
const toBinary = (bytes) => Array.from(bytes, (byte) => String.fromCharCode(byte)).join("");

export const hex = (n, width) => n.toString(16).padStart(width, "0");

export const fromBase64 = (text = "") => fromBinary(atob(text));

export function fromWire(wire) {
  const binary = toBinary(new TextEncoder().encode(wire));
  return fromBinary(binary.replace(/%([0-9a-f]{2})/gi, (_, digits) => String.fromCharCode(parseInt(digits, 16))));
}

// toWire takes bytes or a string, and encodes as the server does.
export function toWire(key) {
  const bytes = typeof key === "string" ? new TextEncoder().encode(key) : key;
  return toBinary(bytes).replace(/[^\w./-]/g, (char) => "%" + hex(char.charCodeAt(0), 2).toUpperCase());
}

// isCut reports whether the server has left out the end of a long key.
export const isCut = (wire) => wire.endsWith("…");

// A sequence that looks like one character of UTF-8, or else a byte that is not ASCII.
const sequence = /[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}|[\x80-\xff]/g;

// decode reads UTF-8. A byte that is not becomes the lone surrogate U+DC00 plus its value, which
// no valid text holds.
export function decode(bytes) {
  const or = (some, fallback) => {
    try {
      return strict.decode(some);
    } catch {
      return fallback();
    }
  };
  const stray = (char) => String.fromCharCode(0xdc00 + char.charCodeAt(0));
  return or(bytes, () => toBinary(bytes).replace(sequence, (run) => or(fromBinary(run), () => run.replace(/./gs, stray))));
}

export const wireText = (wire) => decode(fromWire(wire));
