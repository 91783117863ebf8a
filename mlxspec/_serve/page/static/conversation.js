/**
 * A conversation as it is stored and exported. Its messages form a tree, since an edit or a retry makes a branch and
 * loses nothing. The path from the root to `leaf` is what is shown and sent.
 */

export const VERSION = 1;
export const ORIGINS = /** @type {const} */ (["drafter", "prompt", "earlier_reply", "prediction", "grammar", "target"]);
const LONGEST_TITLE = 60;

/**
 * @typedef {typeof ORIGINS[number]} Origin
 * @typedef {{kind: "text" | "picture", name: string, data: string}} Attachment A picture's data is a data: URL.
 * @typedef {{id: string, name: string, arguments: string}} Call
 * @typedef {{seconds: number, plainSeconds: number}} Gain
 *
 * @typedef {object} Round
 * @property {[string, Origin][]} tokens
 * @property {number} accepted
 * @property {(string | null)[]} rejected A guess is null if the server withheld it.
 * @property {string} reason If nothing was drafted, this is a key of the reply's `reasons`.
 *
 * @typedef {object} Reply
 * @property {string} model
 * @property {"adaptive" | "fixed" | "off"} drafting
 * @property {string} reasoning
 * @property {Call[]} calls
 * @property {Round[]} rounds
 * @property {Record<string, string>} reasons
 * @property {Gain | null} gain
 * @property {number} speed
 * @property {number} prompt
 * @property {number} written
 * @property {string} end It is "stopped" until the server says otherwise.
 * @property {string} error
 *
 * @typedef {object} Message
 * @property {string} id
 * @property {string} parent It is empty for a first message.
 * @property {"user" | "assistant" | "tool"} role
 * @property {string} text
 * @property {Attachment[]} attachments
 * @property {string} callId The call that a tool's message answers.
 * @property {Reply | null} reply
 *
 * @typedef {object} Conversation
 * @property {number} version
 * @property {string} id
 * @property {string} title
 * @property {number} updated
 * @property {string} system
 * @property {string} leaf
 * @property {Message[]} messages A parent comes before its children.
 */

/** It has 128 random bits. */
export function newId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** @param {string} system @returns {Conversation} */
export function newConversation(system) {
  return { version: VERSION, id: newId(), title: "", updated: Date.now(), system, leaf: "", messages: [] };
}

/** @param {string} model @returns {Reply} */
export function newReply(model) {
  return {
    model,
    drafting: "adaptive",
    reasoning: "",
    calls: [],
    rounds: [],
    reasons: {},
    gain: null,
    speed: 0,
    prompt: 0,
    written: 0,
    end: "stopped",
    error: "",
  };
}

/**
 * Adds a message after the leaf, or after the parent that it names, and makes it the leaf.
 * @param {Conversation} conversation
 * @param {Partial<Message> & Pick<Message, "role">} fields
 */
export function add(conversation, fields) {
  const defaults = { parent: conversation.leaf, text: "", attachments: [], callId: "", reply: null };
  /** @type {Message} */
  const message = { ...defaults, ...fields, id: newId() };
  conversation.messages.push(message);
  conversation.leaf = message.id;
  conversation.updated = Date.now();
  conversation.title ||= titleOf(message);
  return message;
}

/** @param {Message} message */
function titleOf(message) {
  const letters = Array.from(message.text.trim().split("\n", 1)[0] || message.attachments[0]?.name || "Untitled");
  return letters.slice(0, LONGEST_TITLE).join("") + (letters.length > LONGEST_TITLE ? "…" : "");
}

/** The messages from the root to one of them. @param {Conversation} conversation */
export function path(conversation, last = conversation.leaf) {
  const byId = new Map(conversation.messages.map((message) => [message.id, message]));
  const messages = [];
  for (let message = byId.get(last); message; message = byId.get(message.parent)) messages.push(message);
  return messages.reverse();
}

/** @param {Conversation} conversation @param {Message} message */
export function siblings(conversation, message) {
  return conversation.messages.filter((other) => other.parent === message.parent);
}

/** Shows the latest branch that goes through a message. @param {Conversation} conversation @param {Message} message */
export function follow(conversation, message) {
  const below = new Set([message.id]);
  conversation.leaf = message.id;
  for (const other of conversation.messages) {
    if (below.has(other.parent)) {
      below.add(other.id);
      conversation.leaf = other.id;
    }
  }
}

/** Takes in what another copy's messages have and its own lack. @param {Conversation} ours @param {Message[]} theirs */
export function merge(ours, theirs) {
  const known = new Map(ours.messages.map((message) => [message.id, message]));
  for (const message of theirs) {
    const own = known.get(message.id);
    if (!own) ours.messages.push(message);
    if (own?.reply && message.reply && message.reply.rounds.length > own.reply.rounds.length) {
      own.text = message.text;
      Object.assign(own.reply, message.reply);
    }
  }
}

/** A reply as the model wrote it, with its reasoning and its markers. @param {Round[]} rounds */
export function writtenText(rounds) {
  return rounds.flatMap((round) => round.tokens.map(([text]) => text)).join("");
}

/** The history in OpenAI's form. @param {Conversation} conversation */
export function toMessages(conversation) {
  const said = path(conversation).filter((message) => !message.reply || message.text || message.reply.calls.length);
  return [...(conversation.system ? [{ role: "system", content: conversation.system }] : []), ...said.map(toMessage)];
}

/** @param {Message} message */
function toMessage({ role, text, attachments, callId, reply }) {
  if (reply) {
    const calls = reply.calls.map(({ id, ...called }) => ({ id, type: "function", function: called }));
    return { role, content: text, reasoning_content: reply.reasoning, tool_calls: calls };
  }
  if (role === "tool") return { role, content: text, tool_call_id: callId };
  return { role, content: attachments.length ? [...attachments.map(toPart), { type: "text", text }] : text };
}

/** @param {Attachment} attachment */
function toPart({ kind, name, data }) {
  if (kind === "picture") return { type: "image_url", image_url: { url: data } };
  let fence = "```";
  while (data.includes(fence)) fence += "`";
  return { type: "text", text: `${name}:\n${fence}\n${data.trimEnd()}\n${fence}\n` };
}
