/** What the user can do to a conversation, and the replies that are being written. */

import { Composer } from "./composer.js";
import { connection } from "./connection.js";
import { add, follow, newConversation, path } from "./conversation.js";
import { announce, toast } from "./dom.js";
import { Run } from "./run.js";
import { followEnd } from "./scroller.js";
import { settings } from "./settings.js";
import { store } from "./store.js";
import { Thread } from "./thread.js";

/** @import { Attachment, Conversation } from "./conversation.js" */

// A growing reply is drawn at most this often. Marked tokens cost more to draw, and the model may want the processor.
const PAINT_MILLISECONDS = { text: 50, drafting: 125 };
const SAVE_MILLISECONDS = 10_000;

export class Chat {
  conversation = newConversation(settings.system);
  composer = new Composer(
    (text, attachments) => this.#send(text, attachments),
    () => this.stop(),
  );
  #thread = new Thread({
    tryPrompt: (text) => {
      this.#thread.showsDrafting = true;
      this.#send(text, []);
    },
    edit: (message, text) => this.#branchOff(message.parent, [{ ...message, text }]),
    retry: (message) => this.#branchOff(message.parent, []),
    answerCalls: (message, results) => {
      const calls = message.reply?.calls ?? [];
      const answers = calls.map(
        ({ id }, index) => /** @type {const} */ ({ role: "tool", text: results[index], callId: id }),
      );
      this.#branchOff(message.id, answers);
    },
    branch: (message) => {
      follow(this.conversation, message);
      store.save(this.conversation);
      this.refresh();
    },
  });
  /** @type {Map<Conversation, Run>} */
  #runs = new Map();

  constructor() {
    document.addEventListener("visibilitychange", () => {
      for (const conversation of this.#runs.keys()) this.#saveUnlessDeleted(conversation);
    });
  }

  /** With none, it starts a new one. @param {Conversation | undefined} conversation */
  open(conversation) {
    if (conversation && conversation === this.conversation) return;
    this.conversation = conversation ?? newConversation(settings.system);
    this.composer.showProblem("");
    this.refresh();
    followEnd(Boolean(conversation));
  }

  refresh() {
    const run = this.#runs.get(this.conversation);
    this.#thread.show(this.conversation, run);
    this.composer.setBusy(Boolean(run));
    this.showContext();
  }

  showContext() {
    const reply = path(this.conversation).findLast((message) => message.reply?.prompt)?.reply;
    this.composer.showContext(reply ? reply.prompt + reply.written : 0);
  }

  stop(conversation = this.conversation) {
    this.#runs.get(conversation)?.stop();
  }

  /** @param {string} system */
  setSystem(system) {
    this.conversation.system = system;
    this.#saveUnlessDeleted(this.conversation);
  }

  /** @param {Conversation} conversation */
  #saveUnlessDeleted(conversation) {
    if (store.conversations.has(conversation.id)) store.save(conversation);
  }

  /** @param {string} text @param {Attachment[]} attachments */
  async #send(text, attachments) {
    const conversation = this.conversation;
    const question = add(conversation, { role: "user", text, attachments });
    const { reply, message } = await this.#reply();
    if (!reply.error || reply.rounds.length || conversation !== this.conversation) return;
    // The message may be what the server refused, so it must not stay in the history.
    conversation.leaf = question.parent;
    if (!question.parent) {
      conversation.title = "";
      history.replaceState(null, "", location.hash.replace(`chat/${conversation.id}`, ""));
    }
    store.drop(conversation, [question.id, message.id]);
    this.refresh();
    this.composer.giveBack(text, attachments);
    this.composer.showProblem(reply.error);
  }

  /**
   * Adds some messages after an earlier one, and has the model reply. Returns whether it could.
   * @param {string} parent
   * @param {Parameters<typeof add>[1][]} messages
   */
  #branchOff(parent, messages) {
    if (this.#runs.has(this.conversation)) {
      toast("A reply is being written. Stop it first, or wait for it.");
      return false;
    }
    this.conversation.leaf = parent;
    for (const message of messages) add(this.conversation, message);
    this.#reply();
    return true;
  }

  async #reply() {
    const conversation = this.conversation;
    const run = new Run(conversation);
    this.#runs.set(conversation, run);
    history.replaceState(null, "", `#/chat/${conversation.id}`);
    store.save(conversation);
    this.composer.showProblem("");
    this.composer.focus();
    this.refresh();
    followEnd(true);

    let paint = 0;
    let paintedAt = 0;
    const draw = () => {
      paint = 0;
      paintedAt = performance.now();
      this.#thread.update(run);
    };
    const saving = setInterval(() => {
      this.#saveUnlessDeleted(conversation);
      this.showContext();
    }, SAVE_MILLISECONDS);
    await run.finish(() => {
      const pause = this.#thread.showsDrafting ? PAINT_MILLISECONDS.drafting : PAINT_MILLISECONDS.text;
      paint ||= setTimeout(draw, paintedAt + pause - performance.now());
    });
    clearTimeout(paint);
    clearInterval(saving);

    this.#runs.delete(conversation);
    this.#saveUnlessDeleted(conversation);
    if (conversation === this.conversation) this.refresh();
    announce(run.reply.error || `The reply has ended. ${run.message.text}`);
    connection.refresh();
    return run;
  }
}
