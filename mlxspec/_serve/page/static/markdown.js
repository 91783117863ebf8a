/**
 * Markdown that may still be growing. The server parses it. New text is shown at once as it is, and the blocks that can
 * still change are rendered again now and then.
 */

import { call } from "./api.js";
import { copyButton, fill, h } from "./dom.js";

/** @import { Attributes } from "./dom.js" */
/** @typedef {string | [string, Attributes, ...any[]]} Tree */
/** @typedef {{blocks: Tree[], settled: number, lines: number}} Rendered */

const MAX_TEXTS = 20;
const MAX_CHARACTERS = 200_000;
// Rendering takes the server's time from the reply, so each pause is many times as long as the rendering before it.
const PAUSE = { least: 120, times: 8, most: 3000 };
const PLAIN = /^[\p{L}\p{N} ,.;:'"?!]*$/u; // Such text changes no markup.
const CONTAINERS = "p, ul, ol, li, blockquote, h1, h2, h3, h4, h5, h6, .code-block, pre, pre > code";

/** @type {Set<MarkdownView>} */
const waiting = new Set();
let isRendering = false;
let isUrgent = false; // A text that is whole waits for no pause.
let endPause = () => {};

export class MarkdownView {
  element = h("div", { class: "markdown" });
  #tail = h("span", { class: "tail" });
  #text = "";
  #rendered = 0; // These are counts of characters.
  #settled = 0;
  #settledBlocks = 0;

  constructor() {
    this.element.append(this.#tail);
  }

  /** @param {string} source It starts with what was set before. @param {boolean} isWhole */
  set(source, isWhole) {
    const text = source.replace(/\r\n?/g, "\n").trimEnd();
    if (text !== this.#text) {
      this.#text = text;
      this.#showTail();
    }
    const tail = text.slice(this.#rendered);
    const needsParsing = tail && (isWhole || !this.#rendered || !PLAIN.test(tail));
    if (needsParsing && text.length - this.#settled <= MAX_CHARACTERS) {
      waiting.add(this);
      isUrgent ||= isWhole;
      if (isWhole) endPause();
      renderWaiting();
    }
  }

  #showTail() {
    const tail = this.#text.slice(this.#rendered);
    this.#tail.textContent = this.#tail.parentNode === this.element ? tail.trimStart() : tail;
  }

  get unsettled() {
    return this.#text.slice(this.#settled).toWellFormed();
  }

  /** @param {string} source What `unsettled` was. @param {Rendered} rendered */
  apply(source, { blocks, settled, lines }) {
    this.#tail.remove();
    while (this.element.children.length > this.#settledBlocks) this.element.lastElementChild?.remove();
    fill(this.element, {}, blocks.map(build));
    this.#rendered = this.#settled + source.length;
    this.#settled += lines && source.split("\n", lines).join("\n").length + 1;
    this.#settledBlocks += settled;

    /** @type {Element} */
    let last = this.element;
    const closesCode = source.endsWith("```");
    while (!closesCode && last.lastChild instanceof Element && last.lastChild.matches(CONTAINERS))
      last = last.lastChild;
    last.append(this.#tail);
    this.#showTail();
  }
}

async function renderWaiting() {
  if (isRendering) return;
  isRendering = true;
  await Promise.resolve(); // The other messages of a conversation that is being opened join this call.
  while (waiting.size) {
    const views = [...waiting].slice(-MAX_TEXTS);
    const texts = views.map((view) => view.unsettled);
    for (const view of views) waiting.delete(view);
    isUrgent &&= waiting.size > 0;
    const began = performance.now();
    /** Without the server, the text stays as it is. @type {Rendered[]} */
    const results = await call("markdown", { texts }).catch(() => []);
    for (const [index, rendered] of results.entries()) views[index].apply(texts[index], rendered);
    if (!isUrgent) await pause(performance.now() - began);
  }
  isRendering = false;
}

/** @param {number} spent */
function pause(spent) {
  return new Promise((resolve) => {
    endPause = () => resolve(null);
    setTimeout(resolve, Math.min(Math.max(PAUSE.least, PAUSE.times * spent), PAUSE.most));
  });
}

/** @param {Tree} tree @returns {Node | string} */
function build(tree) {
  if (typeof tree === "string") return tree;
  const [tag, attributes, ...inner] = tree;
  if (tag === "math") return formula(tree);
  const children = inner.map(build);
  if (tag === "pre") return codeBlock(String(attributes["data-language"]), fill(h("code"), {}, children));
  const element = fill(document.createElement(tag), attributes, children);
  if (tag === "a") return fill(element, { target: "_blank", rel: "noopener noreferrer", title: attributes.href }, []);
  return tag === "table" ? h("div", { class: "wide", tabindex: 0 }, element) : element;
}

/** @param {Tree} tree @returns {Node | string} */
function formula(tree) {
  if (typeof tree === "string") return tree;
  const [tag, attributes, ...inner] = tree;
  return fill(document.createElementNS("http://www.w3.org/1998/Math/MathML", tag), attributes, inner.map(formula));
}

/** @param {string} language @param {HTMLElement} code */
function codeBlock(language, code) {
  const copy = copyButton("Copy the code", () => code.textContent ?? "");
  const bar = h("div", { class: "bar", "data-aside": true }, h("span", {}, language || "text"), copy);
  return h("div", { class: "code-block" }, bar, h("pre", { tabindex: 0 }, code));
}
