/** The server's state. A card is drawn again only when what it shows has changed, so that it keeps the focus. */

import { call, key } from "./api.js";
import { bars } from "./charts.js";
import { connection } from "./connection.js";
import { button, byId, copyButton, h, inWords, meter, replace, toast } from "./dom.js";
import { bytes, counted, duration, percent, rounded, sum, whole } from "./format.js";
import { settings } from "./settings.js";

/** @import { Model, ServedRequest, State } from "./connection.js" */
/** @import { Child } from "./dom.js" */

const AGENTS = ["claude", "codex", "opencode", "aider"];
/** @type {Record<string, string>} */
const DRAFTERS = {
  "draft-model": "Draft model",
  ngram: "Lookup",
  suffix: "Suffix lookup",
  mtp: "MTP head",
  assistant: "Assistant head",
};

/** @template T */
class Card {
  #body = h("div", { class: "body" });
  #shown = "";
  #draw;

  /** @param {string} title @param {string} kind @param {(data: T) => Child[]} draw */
  constructor(title, kind, draw) {
    this.element = h("section", { class: `card ${kind}`, "aria-label": title }, h("h2", {}, title), this.#body);
    this.#draw = draw;
  }

  /** @param {T} data */
  show(data) {
    const shown = JSON.stringify(data);
    if (shown !== this.#shown) replace(this.#body, ...this.#draw(data));
    this.#shown = shown;
  }
}

export class ServerView {
  #problem = h("p", { class: "problem", role: "alert", hidden: true });
  #speed = new Card("Speed", "whole", speed);
  #memory = new Card("Memory", "third", memory);
  #cache = new Card("Prompt cache", "third", cache);
  #drafting = new Card("Drafting", "third", drafting);
  #requests = new Card("Requests", "whole", (/** @type {string[]} */ ids) => this.#requestRows(ids));
  #models = new Card("Models", "half", models);
  #learning = new Card("Learning", "half", learning);
  #connect = new Card("Connect", "whole", connect);
  /** @type {Map<string, HTMLElement>} */
  #progress = new Map();

  constructor() {
    const cards = [
      this.#speed,
      this.#memory,
      this.#cache,
      this.#drafting,
      this.#requests,
      this.#models,
      this.#learning,
    ];
    const elements = [...cards, this.#connect].map(({ element }) => element);
    byId("server", HTMLElement).append(h("div", { class: "cards" }, this.#problem, ...elements));
  }

  show() {
    const { state, problem } = connection;
    this.#problem.hidden = !problem;
    if (this.#problem.textContent !== problem) this.#problem.textContent = problem;
    if (!state) return;
    this.#speed.show(state.speeds);
    this.#memory.show(state.memory);
    this.#cache.show({ ...state.cache, ...state.tokens });
    this.#drafting.show(state.tokens);
    this.#requests.show(state.requests.map(({ id }) => id));
    for (const request of state.requests) {
      const cell = this.#progress.get(request.id);
      if (cell) replace(cell, ...progress(request));
    }
    this.#models.show(state.models);
    this.#learning.show(state.models);
    this.#connect.show({ model: connection.model(settings.model)?.id ?? "", hasKey: Boolean(key()) });
  }

  /** @param {string[]} ids */
  #requestRows(ids) {
    this.#progress = new Map(ids.map((id) => [id, h("div", { class: "request" })]));
    const rows = [...this.#progress].map(([id, cell]) =>
      h(
        "div",
        { class: "entry" },
        cell,
        button({}, () => cancel(id), "Cancel"),
      ),
    );
    return rows.length ? rows : [note("Nothing is running or waiting. Requests are listed here without their text.")];
  }
}

/** @param {string} id */
async function cancel(id) {
  await call(`requests/${id}/cancel`, {}).catch((error) => toast(inWords(error)));
  connection.refresh();
}

/** @param {Child[]} children */
function note(...children) {
  return h("p", { class: "note" }, ...children);
}

/** @param {string} figure @param {string} unit */
function headline(figure, unit) {
  return h("p", { class: "headline" }, h("b", {}, figure), ` ${unit}`);
}

/** @param {number[]} speeds */
function speed(speeds) {
  const busy = speeds.filter((value) => value > 0);
  const chart = bars({
    series: [{ kind: "drafter", values: speeds }],
    slots: speeds.length,
    ends: ["5 minutes ago", "Now"],
    description: "Tokens a second over the last five minutes",
  });
  if (!busy.length) return [headline("Idle", "for the last five minutes"), chart];
  return [headline(rounded(sum(busy) / busy.length), "tokens/s while writing, all replies together"), chart];
}

/** @param {State["memory"]} memory */
function memory({ used, limit, weights }) {
  return [headline(bytes(used), `of ${bytes(limit)}`), meter(used / limit), note(`The models take ${bytes(weights)}.`)];
}

/** @param {State["cache"] & State["tokens"]} cache */
function cache({ bytes: size, conversations, prompt, cached }) {
  return [
    headline(percent(cached, prompt), "of prompt tokens hit"),
    meter(prompt && cached / prompt),
    note(`It holds ${counted(conversations, "conversation")} in ${bytes(size)}.`),
  ];
}

/** @param {State["tokens"]} tokens */
function drafting({ written, drafted, accepted }) {
  return [
    headline(percent(accepted, written), "of tokens came from drafts"),
    meter(written && accepted / written),
    note(`${whole(accepted)} of ${counted(drafted, "guess", "guesses")} were accepted.`),
  ];
}

/** @param {ServedRequest} request */
function progress({ route, model, seconds, status, prompt, read, written }) {
  let doing = prompt ? `Waiting, with a prompt of ${counted(prompt, "token")}` : "Waiting for its model";
  if (status === "prefilling") doing = `Reading the prompt: ${whole(read)} of ${counted(prompt, "token")}`;
  else if (status !== "waiting") doing = `Writing: ${counted(written, "token")} so far`;
  const source = route.startsWith("/page/") ? "Chat page" : route;
  return [
    h("b", {}, doing),
    status === "prefilling" && meter(read / prompt),
    note(`${model} · ${source} · ${duration(seconds)}`),
  ];
}

/** @param {Model[]} served */
function models(served) {
  return served.map(({ id, bytes: size, context, sees, loaded }) => {
    const facts = [bytes(size), `context of ${counted(context, "token")}`, sees && "reads pictures"];
    const drafters = loaded?.drafters.map(({ name, bytes: weights }) => {
      const label = DRAFTERS[name] ?? `${name} head`;
      return weights ? `${label} (${bytes(weights)})` : label;
    });
    const about = h(
      "div",
      {},
      h("b", {}, id),
      note(facts.filter(Boolean).join(" · ")),
      drafters && note(drafters.length ? `Drafts with: ${drafters.join(", ")}` : "Drafting is off."),
    );
    return h(
      "div",
      { class: "entry" },
      about,
      h("span", { class: loaded ? "tag on" : "tag" }, loaded ? "Loaded" : "On demand"),
    );
  });
}

/** @param {Model[]} served */
function learning(served) {
  const reports = served.flatMap(({ id, loaded }) => (loaded?.learning ? [{ model: id, ...loaded.learning }] : []));
  if (!reports.length) {
    return [
      note(
        "No loaded model is learning. With ",
        h("code", {}, "serve --learn"),
        ", the drafter is tuned on your conversations while the server is idle.",
      ),
    ];
  }
  return reports.map(({ model, status, conversations, tokens, updates, before, after }) => {
    const gained = before && after && headline(after.toFixed(2), `tokens a round, from ${before.toFixed(2)} before`);
    const seen = [counted(conversations, "conversation"), counted(tokens, "token"), counted(updates, "update")];
    return h(
      "div",
      { class: "entry" },
      h("div", {}, h("b", {}, model), gained || null, note(status), note(seen.join(" · "))),
    );
  });
}

/** @param {string} word */
function shellWord(word) {
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
}

/** @param {{model: string, hasKey: boolean}} server */
function connect({ model, hasKey }) {
  const host = location.hostname.replace(/^\[|\]$/g, "");
  const flags = [
    !["localhost", "127.0.0.1"].includes(host) && `--host ${shellWord(host)}`,
    location.port !== "8080" && `--port ${location.port || 80}`,
    `--model ${shellWord(model)}`,
    hasKey && "--api-key YOUR_KEY",
  ];
  const lines = [
    ["OpenAI base URL", new URL("v1", location.href).href],
    ["Anthropic base URL", new URL(".", location.href).href.replace(/\/$/, "")],
    ...AGENTS.map((agent) => [`Launch ${agent}`, `mlxspec launch ${agent} ${flags.filter(Boolean).join(" ")}`]),
  ];
  return lines.map(([name, text]) =>
    h(
      "div",
      { class: "entry command" },
      h("span", {}, name),
      h("code", {}, text),
      copyButton(`Copy: ${name}`, () => text),
    ),
  );
}
