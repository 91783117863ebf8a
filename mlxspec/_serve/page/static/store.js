/** The conversations of this browser, in IndexedDB. Tabs tell each other what they have changed. */

import { merge, VERSION } from "./conversation.js";
import { inWords, toast } from "./dom.js";

/** @import { Conversation } from "./conversation.js" */

const TABLE = "conversations";

/** @template T @param {IDBRequest<T>} request @returns {Promise<T>} */
function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** @param {IDBTransaction} transaction */
function completion(transaction) {
  return new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
}

/** It sends "change" when its list has changed, and "elsewhere", with an id, when another tab changed that one. */
class Store extends EventTarget {
  /** @type {Map<string, Conversation>} */
  conversations = new Map();
  /** @type {IDBDatabase | null} */
  #database = null;
  /** @type {Set<string>} */
  #dropped = new Set();
  #tabs = new BroadcastChannel("mlxspec");

  /** If the browser keeps nothing, the page still works until it is closed. */
  async open() {
    try {
      const request = indexedDB.open("mlxspec", 1);
      request.onupgradeneeded = () => request.result.createObjectStore(TABLE, { keyPath: "id" });
      this.#database = await result(request);
      /** @type {Conversation[]} */
      const stored = await result(this.#table("readonly").getAll());
      const readable = stored.filter((conversation) => conversation.version === VERSION);
      this.conversations = new Map(readable.map((conversation) => [conversation.id, conversation]));
      if (readable.length < stored.length) toast("Some conversations are from a newer mlxspec, and are not listed.");
    } catch (error) {
      toast(`This browser's stored conversations cannot be opened: ${inWords(error)}`);
    }
    this.#tabs.onmessage = (event) => this.#reread(event.data);
    this.dispatchEvent(new Event("change"));
  }

  /** @param {IDBTransactionMode} mode */
  #table(mode) {
    if (!this.#database) throw new Error("The browser gives this page no storage.");
    return this.#database.transaction(TABLE, mode).objectStore(TABLE);
  }

  /** Messages that another tab has added are kept. @param {Conversation} conversation */
  save(conversation) {
    this.conversations.set(conversation.id, conversation);
    return this.#write(conversation.id, async (table) => {
      /** @type {Conversation | undefined} */
      const stored = await result(table.get(conversation.id));
      if (stored) merge(conversation, this.#kept(stored));
      table.put(conversation);
    });
  }

  /** Takes messages out of a conversation, for good. @param {Conversation} conversation @param {string[]} ids */
  drop(conversation, ids) {
    for (const id of ids) this.#dropped.add(id);
    conversation.messages = this.#kept(conversation);
    return conversation.messages.length ? this.save(conversation) : this.remove(conversation);
  }

  /** @param {Conversation} conversation */
  #kept({ messages }) {
    return messages.filter(({ id }) => !this.#dropped.has(id));
  }

  /** @param {Conversation} conversation */
  remove(conversation) {
    this.conversations.delete(conversation.id);
    return this.#write(conversation.id, (table) => table.delete(conversation.id));
  }

  /** @param {string} id @param {(table: IDBObjectStore) => unknown} change */
  async #write(id, change) {
    this.dispatchEvent(new Event("change"));
    try {
      const table = this.#table("readwrite");
      await Promise.all([change(table), completion(table.transaction)]);
      this.#tabs.postMessage(id);
      return true;
    } catch (error) {
      toast(`The conversation could not be saved, so export it if you want to keep it. ${inWords(error)}`);
      return false;
    }
  }

  /** @param {string} id */
  async #reread(id) {
    /** @type {Conversation | undefined} */
    const stored = await result(this.#table("readonly").get(id));
    const ours = this.conversations.get(id);
    if (!stored) {
      this.conversations.delete(id);
    } else if (ours) {
      merge(ours, this.#kept(stored));
      Object.assign(ours, { ...stored, messages: ours.messages });
    } else {
      this.conversations.set(id, stored);
    }
    this.dispatchEvent(new Event("change"));
    this.dispatchEvent(new CustomEvent("elsewhere", { detail: id }));
  }
}

export const store = new Store();
