/** A reply as the model wrote it, with each token marked by where it came from. Pointing at one tells of its round. */

import { writtenText } from "./conversation.js";
import { announce, byId, h, replace } from "./dom.js";
import { counted, whole } from "./format.js";
import { ORIGIN_WORDS } from "./origins.js";
import { findPassage, lightUp } from "./passages.js";

/** @import { Origin, Reply } from "./conversation.js" */
/** @import { Passage, Source } from "./passages.js" */
/** @typedef {{round: number, origin: Origin, start: number, text: string, spans: HTMLElement[]}} TokenRun */

const EXCERPT = 70; // A passage is shown with this many characters on each side.
const GAP = 8;
const INLINE_GUESSES = 3; // The tip has all of a round's rejected guesses, and the text only this many.
const WITHHELD = " •";
/** @type {Record<string, number>} */
const ARROWS = { ArrowLeft: -1, ArrowRight: 1 };
const tip = byId("tip", HTMLElement);

export class TokenView {
  element = h("div", {
    class: "tokens",
    tabindex: 0,
    role: "group",
    "aria-label": "The reply's tokens. The left and right arrow keys tell where each came from.",
  });
  /** A run is a round's tokens of one origin. @type {TokenRun[]} */
  #runs = [];
  /** @type {WeakMap<EventTarget, TokenRun>} */
  #runOf = new WeakMap();
  /** @type {TokenRun | undefined} */
  #pointed;
  #line = this.#newLine();
  #rounds = 0;
  #length = 0;
  #reply;
  #sources;

  /** @param {Reply} reply @param {(origin: Origin) => Source[]} sources Where a run may have been copied from. */
  constructor(reply, sources) {
    this.#reply = reply;
    this.#sources = sources;
    const element = this.element;
    element.addEventListener("pointerover", ({ target }) => this.#point(this.#runOf.get(target ?? element)));
    element.addEventListener("pointerleave", ({ pointerType }) => pointerType === "touch" || this.#point(undefined));
    element.addEventListener("blur", () => this.#point(undefined));
    element.addEventListener("keydown", (event) => this.#step(event));
  }

  /** Each line is a block of its own, so that a new token has only the last one laid out again. */
  #newLine() {
    return this.element.appendChild(h("div"));
  }

  update() {
    const rounds = this.#reply.rounds;
    for (; this.#rounds < rounds.length; this.#rounds += 1) {
      const { tokens, rejected } = rounds[this.#rounds];
      for (const [text, origin] of tokens) {
        if (origin === "target" && rejected.length) this.#line.append(struck(rejected, INLINE_GUESSES));
        this.#add(text, origin);
      }
    }
  }

  /** @param {string} text @param {Origin} origin */
  #add(text, origin) {
    let run = this.#runs.at(-1);
    if (run?.round !== this.#rounds || run.origin !== origin) {
      run = { round: this.#rounds, origin, start: this.#length, text: "", spans: [] };
      this.#runs.push(run);
    }
    run.text += text;
    this.#length += text.length;
    for (const part of text.match(/[^\n]*\n|[^\n]+/g) ?? []) {
      const endsLine = part.endsWith("\n");
      const span = h("span", { class: `token ${origin}${endsLine ? " ends-line" : ""}` }, part.replace("\n", ""));
      run.spans.push(this.#line.appendChild(span));
      this.#runOf.set(span, run);
      if (endsLine) this.#line = this.#newLine();
    }
  }

  /** @param {KeyboardEvent} event */
  #step(event) {
    if (event.key === "Escape" && this.#pointed) {
      event.preventDefault();
      this.#point(undefined);
    }
    if (!(event.key in ARROWS)) return;
    event.preventDefault();
    const runs = this.#runs.filter(({ spans }) => spans.length);
    const run = runs.at(this.#pointed ? (runs.indexOf(this.#pointed) + ARROWS[event.key]) % runs.length : 0);
    run?.spans[0].scrollIntoView({ block: "nearest" });
    this.#point(run);
    announce(`${run?.text}. ${tip.innerText}`);
  }

  /** @param {TokenRun | undefined} run */
  #point(run) {
    if (run === this.#pointed) return;
    for (const span of this.#pointed?.spans ?? []) span.classList.remove("pointed");
    this.#pointed = run;
    if (!run) return hideTip();
    for (const span of run.spans) span.classList.add("pointed");
    const passage = this.#passage(run);
    lightUp(passage);
    const sentence = passage ? `Copied from ${passage.source.label}:` : ORIGIN_WORDS[run.origin].sentence;
    const { rejected } = this.#reply.rounds[run.round];
    replace(
      tip,
      h("b", {}, this.#summary(run.round)),
      h("p", {}, sentence),
      passage && excerpt(passage),
      rejected.length > 0 && h("p", {}, "Rejected: ", struck(rejected)),
      rejected.includes(null) && h("p", {}, "A dot is a guess that may have been learned from another client's text."),
    );
    showTip(run.spans);
  }

  /** @param {number} index */
  #summary(index) {
    const { accepted, rejected } = this.#reply.rounds[index];
    const guesses = accepted + rejected.length;
    const outcome = guesses ? `${whole(accepted)} of ${counted(guesses, "guess", "guesses")} accepted` : "no guesses";
    return `Round ${whole(index + 1)}: ${outcome}`;
  }

  /** @param {TokenRun} run */
  #passage({ origin, start, text }) {
    if (origin !== "prompt" && origin !== "earlier_reply") return null;
    const before = writtenText(this.#reply.rounds).slice(0, start);
    // A passage may run on into its own copy, but is not the copy itself.
    const own = { label: "earlier in this reply", text: before + text.slice(0, -1), element: this.element };
    return findPassage(text, before, [...this.#sources(origin), ...(origin === "prompt" ? [own] : [])]);
  }
}

/** @param {(string | null)[]} guesses */
function struck(guesses, most = guesses.length) {
  const shown = guesses.slice(0, most).map((guess) => guess ?? WITHHELD);
  const text = shown.join("").replaceAll("\n", "↵").replace(/\s+/g, " ");
  return h("del", { "data-aside": true }, guesses.length > most ? `${text}…` : text);
}

/** @param {Passage} passage */
function excerpt({ source: { text }, start, end }) {
  const before = text.slice(Math.max(0, start - EXCERPT), start).split("\n");
  const after = text.slice(end, end + EXCERPT).split("\n");
  return h("blockquote", {}, before.at(-1), h("mark", {}, text.slice(start, end)), after[0]);
}

/** It goes beside a short line, or else below the run, since the passage is usually above. @param {Element[]} spans */
function showTip(spans) {
  tip.hidden = false;
  const first = spans[0].getBoundingClientRect();
  const below = spans[spans.length - 1].getBoundingClientRect().bottom + GAP;
  const line = [...(spans[0].parentElement?.children ?? [])];
  const beside = line.reduce((right, token) => Math.max(right, token.getBoundingClientRect().right), 0) + 2 * GAP;
  const goesBeside = beside + tip.offsetWidth < innerWidth - GAP;
  const top = goesBeside ? first.bottom - tip.offsetHeight : below;
  const left = goesBeside ? beside : Math.min(first.left, innerWidth - tip.offsetWidth - GAP);
  const fits = top + tip.offsetHeight < innerHeight;
  tip.style.top = `${Math.max(GAP, fits ? top : first.top - GAP - tip.offsetHeight)}px`;
  tip.style.left = `${Math.max(GAP, left)}px`;
}

export function hideTip() {
  tip.hidden = true;
  lightUp(null);
}
