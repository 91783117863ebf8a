/** A reply: its reasoning, answer and calls, or else its tokens with what drafting did. */

import { connection } from "./connection.js";
import { writtenText } from "./conversation.js";
import { button, copyButton, h, icon, iconButton, meter, replace, setText } from "./dom.js";
import { DraftingPanel, gainInWords } from "./drafting.js";
import { counted, duration, rounded, shortName, whole } from "./format.js";
import { MarkdownView } from "./markdown.js";
import { TokenView } from "./tokens.js";

/** @import { Call, Message, Origin, Reply } from "./conversation.js" */
/** @import { Source } from "./passages.js" */
/** @import { Run } from "./run.js" */

/**
 * @typedef {object} ReplyActions
 * @property {() => void} retry
 * @property {(results: string[]) => void} answerCalls
 * @property {(isShown: boolean) => void} toggled
 * @property {(origin: Origin) => Source[]} sources
 */

const FIGURES_MILLISECONDS = 1000; // While a reply is written, its figures change this often.
const TICKER_LENGTH = 200; // Folded reasoning shows its last words, as far as they fit a line.
/** @type {Record<string, string>} */
const ENDINGS = {
  stopped: "Stopped.",
  length: "The reply reached its limit on length.",
  context: "The model's context is full. Start a new chat, or edit an earlier message.",
};

export class ReplyView {
  branches = h("span", { class: "branches" });
  #progress = h("div", { class: "progress" });
  #ticker = h("span", { class: "ticker", "aria-hidden": "true" });
  #thoughts = new MarkdownView();
  #reasoning = h(
    "details",
    { class: "reasoning", hidden: true },
    h("summary", {}, "Reasoning", this.#ticker),
    this.#thoughts.element,
  );
  #answer = new MarkdownView();
  #calls = h("div", { class: "calls" });
  #body = h("div");
  #ending = h("div", { class: "ending" });
  #gain = h("span");
  #estimate = h("small", { hidden: true }, "estimate");
  #toggle;
  #facts = h("span", { class: "facts" });
  #footer;
  /** @type {{tokens: TokenView, panel: DraftingPanel} | null} */
  #drafting = null;
  /** @type {Run | null} */
  #run = null;
  #isLast = false;
  #figuresTimer = 0;
  #callsShown = "";
  #message;
  #reply;
  #actions;

  /** @param {Message} message @param {Reply} reply @param {ReplyActions} actions @param {boolean} showsDrafting */
  constructor(message, reply, actions, showsDrafting) {
    this.#message = message;
    this.#reply = reply;
    this.#actions = actions;
    const attributes = { class: "gain", title: "Show or hide the drafting" };
    this.#toggle = button(attributes, () => this.#flip(), icon("bolt"), this.#gain, this.#estimate);
    const copy = copyButton("Copy the reply", () => message.text);
    const retry = iconButton("retry", "Try again", actions.retry);
    const buttons = h("span", { class: "actions" }, this.branches, copy, retry);
    this.#footer = h("footer", {}, this.#toggle, this.#facts, buttons);
    const parts = [this.#progress, this.#body, this.#calls, this.#ending, this.#footer];
    this.element = h("article", { class: "message reply", "aria-label": "Reply" }, ...parts);
    this.#setDrafting(showsDrafting);
    this.#reasoning.addEventListener("toggle", () => this.#showText());
  }

  /** @param {boolean} isShown */
  #setDrafting(isShown) {
    const reply = this.#reply;
    this.#drafting = isShown
      ? { tokens: new TokenView(reply, this.#actions.sources), panel: new DraftingPanel(reply) }
      : null;
    this.#toggle.ariaExpanded = String(isShown);
    this.#body.className = isShown ? "x-ray" : "";
    if (this.#drafting) replace(this.#body, this.#drafting.tokens.element, this.#drafting.panel.element);
    else replace(this.#body, this.#reasoning, this.#answer.element);
  }

  #flip() {
    this.#setDrafting(!this.#drafting);
    this.#actions.toggled(Boolean(this.#drafting));
    this.#showFigures();
    this.update(this.#run, this.#isLast);
    this.#toggle.scrollIntoView({ block: "nearest" });
  }

  /** @param {Run | null} run It is null once the reply has ended. @param {boolean} isLast */
  update(run, isLast) {
    const hasBegun = this.#reply.rounds.length > 0;
    this.#run = run;
    this.#isLast = isLast;
    this.element.ariaBusy = String(Boolean(run));
    this.#progress.hidden = hasBegun || !run;
    this.#footer.hidden = !this.#progress.hidden;
    this.#body.hidden = !hasBegun && !this.#message.text;
    this.#toggle.hidden = !hasBegun;
    if (run && !hasBegun) return replace(this.#progress, ...progress(run));
    this.#showText();
    this.#showCalls();
    if (!run) this.#showEnding();
    if (run && this.#gain.textContent)
      this.#figuresTimer ||= setTimeout(() => this.#showFigures(), FIGURES_MILLISECONDS);
    else this.#showFigures();
  }

  #showText() {
    if (this.#drafting) return this.#drafting.tokens.update();
    const { reasoning, calls } = this.#reply;
    const isReasoning = this.#run && !this.#message.text && !calls.length;
    this.#reasoning.hidden = !reasoning;
    setText(this.#ticker, isReasoning ? reasoning.slice(-TICKER_LENGTH) : "");
    if (this.#reasoning.open) this.#thoughts.set(reasoning, !isReasoning);
    this.#answer.set(this.#message.text, !this.#run);
  }

  #showFigures() {
    const { gain, written, speed, model } = this.#reply;
    clearTimeout(this.#figuresTimer);
    this.#figuresTimer = 0;
    setText(this.#gain, gain ? gainInWords(gain) : "Drafting");
    this.#estimate.hidden = !gain;
    const facts = [
      speed > 0 && `${rounded(speed)} tokens/s`,
      written > 0 && counted(written, "token"),
      shortName(model),
    ];
    setText(this.#facts, facts.filter(Boolean).join(" · "));
    this.#drafting?.panel.update();
  }

  /** The page runs no tool. The user may type what each would have returned. */
  #showCalls() {
    const calls = this.#reply.calls;
    const asks = this.#isLast && !this.#run && calls.length > 0;
    const shown = `${calls.length} ${asks}`;
    if (shown === this.#callsShown) return;
    this.#callsShown = shown;
    const fields = calls.map(({ name }) =>
      h("textarea", { rows: 2, placeholder: "Type what the tool would return", "aria-label": `The result of ${name}` }),
    );
    const send = () => this.#actions.answerCalls(fields.map((field) => field.value));
    replace(
      this.#calls,
      ...calls.map((call, index) => h("div", { class: "call" }, ...showCall(call), asks && fields[index])),
      asks && button({}, send, calls.length > 1 ? "Send the results" : "Send the result"),
    );
  }

  #showEnding() {
    const { error, end } = this.#reply;
    const note = Object.hasOwn(ENDINGS, end) && h("p", { class: "note" }, ENDINGS[end]);
    replace(this.#ending, error ? h("p", { class: "problem", role: "alert" }, error) : note);
  }

  /** @returns {Source[]} */
  sources() {
    const label = "an earlier reply";
    const written = writtenText(this.#reply.rounds);
    if (this.#drafting) return [{ label, text: written, element: this.#drafting.tokens.element }];
    return [
      { label, text: this.#reply.reasoning, element: this.#thoughts.element },
      { label, text: this.#message.text, element: this.#answer.element },
    ];
  }
}

/** @param {Call} call */
function showCall(call) {
  return [h("div", { class: "name" }, icon("tool"), "Calls ", h("b", {}, call.name)), h("pre", {}, call.arguments)];
}

/** @param {Run} run */
function progress(run) {
  const model = connection.model(run.reply.model);
  if (!run.progress) return [model && !model.loaded ? `Loading ${model.id}…` : "Reading the prompt…"];
  const { waiting, prompt, cached, read, seconds } = run.progress;
  if (waiting) return ["Waiting for its turn behind other requests…"];
  const left = read > cached && read < prompt ? (seconds * (prompt - read)) / (read - cached) : 0;
  const facts = [
    `Reading the prompt: ${whole(read)} of ${counted(prompt, "token")}`,
    cached > 0 && `${whole(cached)} from the cache`,
    left >= 1 && `about ${duration(Math.round(left))} left`,
  ];
  return [facts.filter(Boolean).join(" · "), meter(read / prompt)];
}
