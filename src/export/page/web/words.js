// Numbers as the text report writes them.

/** As Rust rounds: an exact half goes to the even digit. @param {number} value @param {number} decimals */
function fixed(value, decimals) {
  const exact = Number(value.toFixed(9));
  const units = exact * 10 ** decimals;
  const isTieAboveEven = Number.isInteger(exact * 8) && units % 2 === 0.5;
  return (isTieAboveEven ? Math.floor(units) / 10 ** decimals : exact).toFixed(decimals);
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds >= 100) return `${fixed(seconds, 0)} s`;
  if (seconds >= 1 - 1e-9) return `${fixed(seconds, 2)} s`;
  if (seconds >= 0.01 - 1e-9) return `${fixed(seconds * 1e3, 0)} ms`;
  return seconds < 1e-9 ? '0' : `${fixed(seconds * 1e3, 1)} ms`;
}

/** @param {number} part @param {number} whole */
export function percent(part, whole) {
  return `${fixed(whole > 0 ? (100 * part) / whole : 0, 1)}%`;
}

/** @param {number} bytes */
export function size(bytes) {
  const megabytes = bytes / 1e6;
  return megabytes >= 1000 ? `${fixed(megabytes / 1e3, 1)} GB` : `${fixed(megabytes, megabytes >= 10 ? 0 : 1)} MB`;
}

/** @param {number} count @param {string} noun @param {string} [nouns] */
export function counted(count, noun, nouns = `${noun}s`) {
  return `${count} ${count === 1 ? noun : nouns}`;
}

/** @param {import('./types.js').Scene} scene @param {number} value */
export function amount({ report, view }, value) {
  if (view.share) return `${value.toFixed(1)}%`;
  return report.isTimed ? duration(value) : Math.round(value).toString();
}

/** @param {import('./types.js').Scene} scene @param {number} change */
export function signed(scene, change) {
  const text = amount(scene, Math.abs(change));
  return Math.abs(change) < 1e-9 ? text : `${change < 0 ? '−' : '+'}${text}`;
}

/** A few letters that stand for a text in the address, whichever layer it is in. @param {string} text */
export function keyOf(text) {
  let hash = 0x811c9dc5;
  for (let at = 0; at < text.length; at++) hash = Math.imul(hash ^ text.charCodeAt(at), 0x01000193);
  return (hash >>> 1).toString(36);
}
