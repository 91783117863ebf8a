/** What the page knows of the server. It asks for the key when the server wants one. */

import { call, KeyError, key, setKey } from "./api.js";
import { byId, inWords } from "./dom.js";

/**
 * @typedef {object} LoadedModel
 * @property {{name: string, bytes: number}[]} drafters
 * @property {boolean} reasons
 * @property {Learning | null} learning
 * @property {Record<string, number | null>} settings
 *
 * @typedef {{id: string, bytes: number, context: number, sees: boolean, loaded: LoadedModel | null}} Model
 *
 * @typedef {object} ServedRequest
 * @property {string} id
 * @property {string} route
 * @property {string} model
 * @property {number} seconds
 * @property {string} status
 * @property {number} prompt
 * @property {number} read
 * @property {number} written
 *
 * @typedef {object} Learning
 * @property {string} status
 * @property {number} conversations
 * @property {number} tokens
 * @property {number} updates
 * @property {number | null} before
 * @property {number | null} after
 *
 * @typedef {object} State
 * @property {Model[]} models
 * @property {{limit: number, used: number, weights: number}} memory
 * @property {{bytes: number, conversations: number}} cache
 * @property {{prompt: number, cached: number, written: number, drafted: number, accepted: number}} tokens
 * @property {number[]} speeds
 * @property {ServedRequest[]} requests
 */

const dialog = byId("key", HTMLDialogElement);
const input = byId("key-input", HTMLInputElement);

/** It sends "change" after each refresh. */
class Connection extends EventTarget {
  /** The last that was received. @type {State | null} */
  state = null;
  /** Why the latest refresh failed, if it did. */
  problem = "";

  async refresh() {
    if (dialog.open) return;
    try {
      this.state = await call("state");
      this.problem = "";
    } catch (error) {
      this.problem = inWords(error);
      if (error instanceof KeyError) askForKey();
    }
    this.dispatchEvent(new Event("change"));
  }

  /** The model of that name, or else the first. @param {string} id */
  model(id) {
    const models = this.state?.models ?? [];
    return models.find((model) => model.id === id) ?? models.at(0);
  }
}

export const connection = new Connection();

function askForKey() {
  byId("key-problem", HTMLElement).hidden = !key();
  input.value = "";
  dialog.showModal();
}

byId("key-form", HTMLFormElement).addEventListener("submit", () => {
  setKey(input.value.trim(), byId("key-remember", HTMLInputElement).checked);
  dialog.close();
  connection.refresh();
});
