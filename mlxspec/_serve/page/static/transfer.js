/** Conversations to and from a file. Anyone may have written one, so every field is checked, and no other is kept. */

import { newId, ORIGINS, VERSION } from "./conversation.js";
import { h } from "./dom.js";
import { counted } from "./format.js";
import { store } from "./store.js";
import { readText } from "./text-file.js";

/** @import { Conversation } from "./conversation.js" */
/** @typedef {(value: any, where: string) => any} Check It returns a clean copy, or throws. */

const FORMAT = "mlxspec-conversations";
const MAX_BYTES = 200e6;
const PICTURE = /^data:image\/(png|jpeg|webp|gif);base64,[\w+/=]*$/;

/** @param {(value: any) => boolean} fits @returns {Check} */
const test = (fits) => (value, where) => {
  if (!fits(value)) throw new Error(`It is damaged at ${where}.`);
  return value;
};
const text = test((value) => typeof value === "string");
const amount = test((value) => Number.isFinite(value) && value >= 0 && value < 1e15);
const object = test((value) => typeof value === "object" && value !== null);
/** @param {readonly unknown[]} values */
const oneOf = (values) => test((value) => values.includes(value));
/** @param {Check} check @returns {Check} */
const orNull = (check) => (value, where) => (value === null ? null : check(value, where));
/** @param {Check} check @returns {Check} */
const list = (check) => (value, where) =>
  Array.from(test(Array.isArray)(value, where), (item, index) => check(item, `${where}[${index}]`));
/** @param {Record<string, Check>} fields @returns {Check} */
const shape = (fields) => (value, where) =>
  Object.fromEntries(
    Object.entries(fields).map(([name, check]) => [name, check(object(value, where)[name], `${where}.${name}`)]),
  );
/** @param {Check} check @param {(value: any) => boolean} fits @returns {Check} */
const refined = (check, fits) => (value, where) => test(fits)(check(value, where), where);

const token = refined(list(text), (pair) => pair.length === 2 && ORIGINS.includes(pair[1]));
const count = refined(amount, (value) => Number.isInteger(value) && value <= 1000);
const reply = shape({
  model: text,
  drafting: oneOf(["adaptive", "fixed", "off"]),
  reasoning: text,
  calls: list(shape({ id: text, name: text, arguments: text })),
  rounds: list(shape({ tokens: list(token), accepted: count, rejected: list(orNull(text)), reason: text })),
  reasons: refined(object, (reasons) => Object.values(reasons).every((value) => typeof value === "string")),
  gain: orNull(shape({ seconds: amount, plainSeconds: amount })),
  speed: amount,
  prompt: amount,
  written: amount,
  end: text,
  error: text,
});
const attachment = refined(
  shape({ kind: oneOf(["text", "picture"]), name: text, data: text }),
  ({ kind, data }) => kind === "text" || PICTURE.test(data),
);
const message = refined(
  shape({
    id: text,
    parent: text,
    role: oneOf(["user", "assistant", "tool"]),
    text,
    attachments: list(attachment),
    callId: text,
    reply: orNull(reply),
  }),
  (value) => (value.role === "assistant") === (value.reply !== null),
);
const conversation = refined(
  shape({
    version: oneOf([VERSION]),
    id: test((value) => typeof value === "string" && /^[\w-]{1,64}$/.test(value)),
    title: text,
    updated: amount,
    system: text,
    leaf: text,
    messages: list(message),
  }),
  isTree,
);

/** @param {Conversation} value */
function isTree({ messages, leaf }) {
  const seen = new Set([""]);
  return messages.every(({ id, parent }) => seen.has(parent) && !seen.has(id) && seen.add(id)) && seen.has(leaf);
}

/** @param {Conversation[]} conversations */
export function exportFile(conversations) {
  const data = JSON.stringify({ format: FORMAT, version: VERSION, conversations });
  const address = URL.createObjectURL(new Blob([data], { type: "application/json" }));
  h("a", { href: address, download: `mlxspec-${new Date().toISOString().slice(0, 10)}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(address), 60_000);
}

/** Imports all of a file or none of it, and says what it did. It replaces no conversation. @param {File} file */
export async function importFile(file) {
  const conversations = parse(await readText(file, MAX_BYTES));
  let added = 0;
  for (const imported of conversations) {
    const own = store.conversations.get(imported.id);
    if (own && JSON.stringify(conversation(own, "").messages) === JSON.stringify(imported.messages)) continue;
    if (!(await store.save(own ? { ...imported, id: newId() } : imported))) throw new Error("The storage is full.");
    added += 1;
  }
  const known = conversations.length - added;
  return `Imported ${counted(added, "conversation")}.${known ? ` ${counted(known, "was", "were")} here already.` : ""}`;
}

/** @param {string} source @returns {Conversation[]} */
function parse(source) {
  let data;
  try {
    data = JSON.parse(source);
  } catch {
    throw new Error("It is not JSON, or has been cut short.");
  }
  if (data?.format !== FORMAT) throw new Error("It is not an export of this page.");
  if (data.version > VERSION) throw new Error("It is from a newer mlxspec. Upgrade to open it.");
  return list(conversation)(data.conversations, "conversations");
}
