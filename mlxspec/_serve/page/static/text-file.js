/** Reads a user's file as its byte-order mark says, or else as UTF-8, or else as Windows-1252. */

import { bytes } from "./format.js";

/** @param {File} file @param {number} limit */
export async function readText(file, limit) {
  if (file.size > limit) throw new Error(`It has ${bytes(file.size)}, and the limit is ${bytes(limit)}.`);
  const data = new Uint8Array(await file.arrayBuffer());
  if (data[0] === 0xff && data[1] === 0xfe) return new TextDecoder("utf-16le").decode(data);
  if (data[0] === 0xfe && data[1] === 0xff) return new TextDecoder("utf-16be").decode(data);
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(data);
  } catch {
    return new TextDecoder("windows-1252").decode(data);
  }
}
