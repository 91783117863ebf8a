/** The list of conversations: search, rename, delete, export and import. */

import { button, byId, fill, h, iconButton, inWords, replace, toast } from "./dom.js";
import { store } from "./store.js";
import { exportFile, importFile } from "./transfer.js";

/** @import { Conversation } from "./conversation.js" */

const DAY = 86_400_000;
const PERIODS = [
  { name: "Today", days: 0 },
  { name: "Yesterday", days: 1 },
  { name: "This past week", days: 7 },
];

export class Sidebar {
  #list = byId("conversations", HTMLElement);
  #search = byId("search", HTMLInputElement);
  #current = "";
  #shown = "";
  #onDelete;

  /** @param {(conversation: Conversation) => void} onDelete */
  constructor(onDelete) {
    this.#onDelete = onDelete;
    this.#search.addEventListener("input", () => this.show(this.#current));
    byId("export", HTMLElement).addEventListener("click", () => {
      if (store.conversations.size) exportFile([...store.conversations.values()]);
      else toast("There is no conversation to export yet.");
    });
    const picker = byId("import-file", HTMLInputElement);
    byId("import", HTMLElement).addEventListener("click", () => picker.click());
    picker.addEventListener("change", async () => {
      const file = picker.files?.[0];
      if (!file) return;
      toast(await importFile(file).catch((error) => `${file.name} was not imported. ${inWords(error)}`));
      picker.value = "";
    });
  }

  /** A list that has not changed is left alone, so that it keeps the focus. @param {string} current */
  show(current) {
    this.#current = current;
    const query = this.#search.value.trim().toLowerCase();
    const found = [...store.conversations.values()].filter((conversation) => !query || matches(conversation, query));
    found.sort((first, second) => second.updated - first.updated);
    const shown = JSON.stringify([current, query, found.map((each) => [each.id, each.title, period(each)])]);
    if (shown === this.#shown) return;
    this.#shown = shown;
    const items = found.flatMap((conversation, index) => {
      const startsPeriod = !index || period(found[index - 1]) !== period(conversation);
      return [startsPeriod && h("li", { class: "period" }, period(conversation)), this.#item(conversation)];
    });
    const empty = query ? "No conversation has that text." : "Conversations are kept in this browser.";
    replace(this.#list, ...items, !found.length && h("li", { class: "note" }, empty));
  }

  /** @param {Conversation} conversation */
  #item(conversation) {
    const { id, title } = conversation;
    const item = h("li");
    const link = h("a", { href: `#/chat/${id}`, class: "row", title, "aria-current": id === this.#current && "page" });
    link.append(h("span", {}, title));
    const actions = h(
      "span",
      { class: "actions" },
      iconButton("edit", "Rename", () => this.#rename(item, conversation)),
      iconButton("download", "Export", () => exportFile([conversation])),
      iconButton("trash", "Delete", () => this.#delete(conversation)),
    );
    return fill(item, {}, [link, actions]);
  }

  /** @param {HTMLElement} item @param {Conversation} conversation */
  #rename(item, conversation) {
    const field = h("input", { value: conversation.title, "aria-label": "Title", maxlength: 200 });
    field.addEventListener("keydown", (event) => {
      if (event.isComposing || (event.key !== "Enter" && event.key !== "Escape")) return;
      event.preventDefault();
      if (event.key === "Escape") field.value = conversation.title;
      field.blur();
      this.#list.querySelector(`a[href="#/chat/${conversation.id}"]`)?.closest("a")?.focus();
    });
    field.addEventListener("blur", () => {
      conversation.title = field.value.trim() || conversation.title;
      this.#shown = "";
      store.save(conversation);
    });
    replace(item, field);
    field.select();
  }

  /** @param {Conversation} conversation */
  #delete(conversation) {
    store.remove(conversation);
    this.#onDelete(conversation);
    const restore = () => {
      store.save(conversation);
      toast("The conversation is back.");
    };
    toast(`Deleted “${conversation.title}”.`, button({}, restore, "Undo"));
  }
}

/** @param {Conversation} conversation @param {string} query */
function matches({ title, messages }, query) {
  const texts = messages.flatMap(({ text, attachments }) => [text, ...attachments.map(({ name }) => name)]);
  return [title, ...texts].some((text) => text.toLowerCase().includes(query));
}

/** @param {Conversation} conversation */
function period({ updated }) {
  const midnight = new Date().setHours(0, 0, 0, 0);
  return PERIODS.find(({ days }) => updated >= midnight - days * DAY)?.name ?? "Earlier";
}
