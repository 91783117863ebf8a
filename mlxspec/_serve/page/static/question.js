/** A message of the user's, or a tool's result. It can be edited, which makes a branch. */

import { showAttachment } from "./attachments.js";
import { button, copyButton, h, iconButton, replace } from "./dom.js";
import { growWithText, isSubmitKey } from "./text-box.js";

/** @import { Message } from "./conversation.js" */
/** @import { Source } from "./passages.js" */

const FENCED = /^```[^\n]*\n([\s\S]*?)\n```[ \t]*$/m;

export class QuestionView {
  element = h("article", { class: "message question" });
  branches = h("span", { class: "branches" });
  #message;
  #onEdit;
  #bubble;
  #attachments;
  #editButton = iconButton("edit", "Edit", () => this.#edit());

  /** @param {Message} message @param {(text: string) => boolean} onEdit It says whether it took the text. */
  constructor(message, onEdit) {
    this.#message = message;
    this.#onEdit = onEdit;
    this.element.ariaLabel = message.role === "tool" ? "Tool result" : "You";
    const parts = message.text.split(FENCED);
    this.#bubble = h(
      "div",
      { class: "bubble" },
      message.role === "tool" && h("small", { "data-aside": true }, "Tool result"),
      ...parts.map((part, index) => (index % 2 ? h("pre", { tabindex: 0 }, part) : trimLines(part))),
    );
    this.#attachments = message.attachments.map(showAttachment);
    this.#show();
  }

  #show() {
    const copy = copyButton("Copy", () => this.#message.text);
    replace(
      this.element,
      h("div", { class: "attachments" }, ...this.#attachments),
      this.#bubble.hasChildNodes() && this.#bubble,
      h("div", { class: "actions" }, this.branches, copy, this.#editButton),
    );
  }

  #edit() {
    const field = h("textarea", { "aria-label": "Edit the message" }, this.#message.text);
    const cancel = () => {
      this.#show();
      this.#editButton.focus();
    };
    const send = () => {
      const hasContent = field.value.trim() || this.#attachments.length;
      if (hasContent && this.#onEdit(field.value)) this.#show();
    };
    field.addEventListener("keydown", (event) => {
      if (isSubmitKey(event)) send();
      if (event.key !== "Escape") return;
      event.preventDefault();
      cancel();
    });
    const buttons = [button({}, cancel, "Cancel"), button({ class: "primary" }, send, "Send as a new branch")];
    replace(
      this.element,
      h("div", { class: "attachments" }, ...this.#attachments),
      h("div", { class: "editor" }, field, h("div", { class: "buttons" }, ...buttons)),
    );
    growWithText(field)();
    field.focus();
    field.selectionStart = field.value.length;
  }

  /** @returns {Source[]} */
  sources() {
    const { role, text, attachments } = this.#message;
    const files = attachments.map(({ kind, name, data }, index) => ({
      label: name,
      text: kind === "text" ? data : "",
      element: this.#attachments[index].querySelector("pre"),
    }));
    return [...files, { label: role === "tool" ? "a tool's result" : "your message", text, element: this.#bubble }];
  }
}

/** @param {string} text */
function trimLines(text) {
  return text.replace(/^\n+/, "").trimEnd();
}
