/** The messages of the conversation that is shown. A message's view is kept for as long as it is on the path. */

import { path, siblings, writtenText } from "./conversation.js";
import { byId, h, iconButton, replace } from "./dom.js";
import { QuestionView } from "./question.js";
import { ReplyView } from "./reply.js";
import { store } from "./store.js";
import { hideTip } from "./tokens.js";
import { welcome } from "./welcome.js";

/** @import { Conversation, Message, Origin } from "./conversation.js" */
/** @import { Source } from "./passages.js" */
/** @import { Run } from "./run.js" */

/**
 * @typedef {object} ThreadActions
 * @property {(text: string) => void} tryPrompt
 * @property {(message: Message, text: string) => boolean} edit
 * @property {(message: Message) => void} retry
 * @property {(message: Message, results: string[]) => void} answerCalls
 * @property {(message: Message) => void} branch
 */

const RECENT_CONVERSATIONS = 30; // Earlier replies are looked for in this many.

export class Thread {
  /** Whether new replies show their drafting. They follow the last that the user opened or closed. */
  showsDrafting = false;
  #element = byId("thread", HTMLElement);
  /** @type {Map<Message, QuestionView | ReplyView>} */
  #views = new Map();
  #actions;

  /** @param {ThreadActions} actions */
  constructor(actions) {
    this.#actions = actions;
  }

  /** @param {Conversation} conversation @param {Run | undefined} run */
  show(conversation, run) {
    hideTip();
    const messages = path(conversation);
    const before = this.#views;
    this.#views = new Map(
      messages.map((message) => [message, before.get(message) ?? this.#newView(conversation, message, run)]),
    );
    const elements = [...this.#views.values()].map(({ element }) => element);
    const kept = elements.filter((element) => element.parentNode).length;
    while (this.#element.children.length > kept) this.#element.lastElementChild?.remove();
    this.#element.append(...(messages.length ? elements.slice(kept) : [welcome(this.#actions.tryPrompt)]));

    for (const [message, view] of this.#views) {
      this.#showBranches(view.branches, siblings(conversation, message), message);
      // Only the last replies can have changed, by growing or by getting a successor.
      if (view instanceof ReplyView && (!before.has(message) || messages.indexOf(message) >= kept - 1)) {
        view.update(run?.message === message ? run : null, message === messages.at(-1));
      }
    }
  }

  /** @param {Run} run */
  update(run) {
    const view = this.#views.get(run.message);
    if (view instanceof ReplyView) view.update(run, true);
  }

  /** @param {Conversation} conversation @param {Message} message @param {Run | undefined} run */
  #newView(conversation, message, run) {
    if (!message.reply) return new QuestionView(message, (text) => this.#actions.edit(message, text));
    /** @type {import("./reply.js").ReplyActions} */
    const actions = {
      retry: () => this.#actions.retry(message),
      answerCalls: (results) => this.#actions.answerCalls(message, results),
      sources: (origin) => this.#sources(conversation, message, origin),
      toggled: (isShown) => {
        this.showsDrafting = isShown;
      },
    };
    return new ReplyView(message, message.reply, actions, this.showsDrafting && run?.message === message);
  }

  /** @param {HTMLElement} element @param {Message[]} versions @param {Message} message */
  #showBranches(element, versions, message) {
    if (versions.length < 2) return replace(element);
    const index = versions.indexOf(message);
    /** @param {string} name @param {string} label @param {number} step */
    const arrow = (name, label, step) =>
      iconButton(name, label, () => {
        const other = versions[(index + step + versions.length) % versions.length];
        this.#actions.branch(other);
        this.#views.get(other)?.branches.querySelectorAll("button")[step < 0 ? 0 : 1].focus();
      });
    const place = h("span", {}, `${index + 1}/${versions.length}`);
    replace(element, arrow("left", "Previous version", -1), place, arrow("right", "Next version", 1));
  }

  /** @param {Conversation} conversation @param {Message} message @param {Origin} origin @returns {Source[]} */
  #sources(conversation, message, origin) {
    const shown = path(conversation, message.parent).flatMap((earlier) => this.#views.get(earlier)?.sources() ?? []);
    if (origin === "prompt")
      return [{ label: "the system prompt", text: conversation.system, element: null }, ...shown];
    const recent = [...store.conversations.values()].sort((a, b) => a.updated - b.updated).slice(-RECENT_CONVERSATIONS);
    const others = recent.flatMap((each) => {
      const isOwn = each === conversation;
      const label = isOwn ? "another version of a reply" : `a reply in “${each.title}”`;
      const messages = isOwn ? each.messages.slice(0, each.messages.indexOf(message)) : each.messages;
      return messages.map(({ reply }) => ({ label, text: writtenText(reply?.rounds ?? []), element: null }));
    });
    return [...others, ...shown];
  }
}
