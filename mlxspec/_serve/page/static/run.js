/** A reply that is being written. It goes on whichever conversation is shown. */

import { replyEvents } from "./api.js";
import { connection } from "./connection.js";
import { add, newReply, toMessages } from "./conversation.js";
import { inWords } from "./dom.js";
import { requestFields, settings } from "./settings.js";

/** @import { Conversation } from "./conversation.js" */
/** @typedef {{waiting: boolean, prompt: number, cached: number, read: number, seconds: number}} Progress */

export class Run {
  /** It is null until the server has read the request, and loaded the model. @type {Progress | null} */
  progress = null;
  #stop = new AbortController();
  #body;

  /** Adds an empty reply after the conversation's leaf. @param {Conversation} conversation */
  constructor(conversation) {
    const model = connection.model(settings.model)?.id ?? settings.model;
    this.#body = { ...requestFields(), model, messages: toMessages(conversation), stream: true };
    this.conversation = conversation;
    this.reply = newReply(model);
    this.message = add(conversation, { role: "assistant", reply: this.reply });
  }

  stop() {
    this.#stop.abort();
  }

  /** An error does not escape, but is kept in the reply. @param {() => void} onChange */
  async finish(onChange) {
    try {
      for await (const event of replyEvents(this.#body, this.#stop.signal)) {
        this.#take(event);
        onChange();
      }
    } catch (error) {
      if (!this.#stop.signal.aborted) this.reply.error = inWords(error);
    }
  }

  /** @param {any} event */
  #take(event) {
    const reply = this.reply;
    if (event.type === "progress") {
      this.progress = event;
      reply.prompt = event.prompt;
      reply.drafting = event.drafting;
    } else if (event.type === "rounds") {
      this.message.text += event.answer;
      reply.reasoning += event.reasoning;
      reply.calls.push(...event.calls);
      reply.rounds.push(...event.rounds);
      Object.assign(reply.reasons, event.reasons);
      Object.assign(reply, { gain: event.gain, speed: event.speed, written: event.written });
    } else if (event.type === "end") {
      reply.end = event.reason;
    }
  }
}
