/** Numbers and names as people read them. */

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

/** @param {number} value */
export function whole(value) {
  return WHOLE.format(value);
}

/** @param {number} count @param {string} noun */
export function counted(count, noun, plural = `${noun}s`) {
  return `${whole(count)} ${count === 1 ? noun : plural}`;
}

/** @param {number} value */
export function rounded(value) {
  return value < 9.95 ? value.toFixed(1) : whole(value);
}

/** @param {number} part @param {number} total */
export function percent(part, total) {
  return `${whole(total ? (100 * part) / total : 0)}%`;
}

/** @param {number} seconds */
export function duration(seconds) {
  const all = Math.round(seconds);
  return all < 90 ? `${rounded(seconds)} s` : `${Math.floor(all / 60)} min ${all % 60} s`;
}

/** @param {number} count */
export function bytes(count) {
  if (count >= 1e9) return `${(count / 1e9).toFixed(1)} GB`;
  return count >= 1e6 || count === 0 ? `${whole(count / 1e6)} MB` : `${whole(Math.ceil(count / 1e3))} kB`;
}

/** A model's name without its owner or its folders. @param {string} id */
export function shortName(id) {
  return id.slice(id.lastIndexOf("/") + 1);
}

/** @param {number[]} values */
export function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}
