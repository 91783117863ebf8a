/** What drafting did for one reply: the legend, the gain, the charts, and why it backed off. */

import { bars, columns, figure } from "./charts.js";
import { ORIGINS } from "./conversation.js";
import { h, meter, replace } from "./dom.js";
import { counted, duration, percent, sum, whole } from "./format.js";
import { ORIGIN_WORDS } from "./origins.js";
import { change, settings } from "./settings.js";

/** @import { Gain, Origin, Reply, Round } from "./conversation.js" */

const BARS = { least: 12, most: 72 };
const DEEPEST = 8;
const NO_ESTIMATE = {
  adaptive: "There is no estimate of the gain until enough rounds, plain steps among them, have been timed.",
  fixed: "The size of drafts is fixed on this server, so no plain step is timed, and the gain is not estimated.",
  off: "Drafting is off on this server, so each round gives one token.",
};

/** @param {Gain} gain */
export function gainInWords({ seconds, plainSeconds }) {
  const saved = plainSeconds - seconds;
  const ratio = (plainSeconds / seconds).toFixed(1);
  if (ratio === "1.0") return "About as fast as plain decoding";
  const times = `${ratio} times plain decoding`;
  return Math.abs(saved) < 0.05 ? times : `${times}, ${duration(Math.abs(saved))} ${saved > 0 ? "saved" : "lost"}`;
}

export class DraftingPanel {
  #legend = h("ul", { class: "legend", "aria-label": "Where the tokens came from" });
  #rejected = h("input", { type: "checkbox" });
  #figures = h("div", { class: "figures" });
  #reply;

  /** @param {Reply} reply */
  constructor(reply) {
    this.#reply = reply;
    const toggle = h(
      "label",
      { class: "check" },
      this.#rejected,
      h("span", {}, "Show ", h("del", {}, "rejected"), " guesses"),
    );
    this.element = h("div", { class: "drafting" }, h("div", { class: "key" }, this.#legend, toggle), this.#figures);
    this.#rejected.addEventListener("change", () => {
      change({ showsRejected: this.#rejected.checked });
      for (const box of document.querySelectorAll(".drafting input")) {
        if (box instanceof HTMLInputElement) box.checked = settings.showsRejected;
      }
    });
  }

  update() {
    const reply = this.#reply;
    const rounds = reply.rounds.slice(1); // The first token comes with the prompt, and is never drafted.
    this.#rejected.checked = settings.showsRejected;
    replace(this.#legend, ...legend(reply.rounds));
    replace(
      this.#figures,
      reply.gain ? race(reply.gain) : h("p", { class: "note" }, NO_ESTIMATE[reply.drafting]),
      rounds.length > 0 && tokensByRound(rounds),
      rounds.length > 0 && acceptanceByDepth(rounds),
      ...backOffs(rounds, reply.reasons),
    );
  }
}

/** @param {Round[]} rounds @param {Origin} origin */
function countOf(rounds, origin) {
  return sum(rounds.map(({ tokens }) => tokens.filter((token) => token[1] === origin).length));
}

/** @param {Round[]} rounds */
function legend(rounds) {
  const total = sum(rounds.map(({ tokens }) => tokens.length));
  return ORIGINS.map((origin) => {
    const count = countOf(rounds, origin);
    const { name, sentence } = ORIGIN_WORDS[origin];
    const sample = h("span", { class: `token ${origin}` }, name);
    return count > 0 && h("li", { title: sentence }, sample, percent(count, total));
  });
}

/** @param {Gain} gain */
function race({ seconds, plainSeconds }) {
  /** @param {string} name @param {number} time @param {string} kind */
  const lane = (name, time, kind) => [
    h("span", {}, name),
    meter(time / Math.max(seconds, plainSeconds), kind),
    h("b", {}, duration(time)),
  ];
  return h(
    "div",
    { class: "race" },
    ...lane("With drafting", seconds, ""),
    ...lane("Plain decoding, estimated", plainSeconds, "plain"),
  );
}

/** In a long reply, each bar is the mean of several rounds. @param {Round[]} rounds */
function tokensByRound(rounds) {
  const size = Math.ceil(rounds.length / BARS.most);
  const groups = Array.from({ length: Math.ceil(rounds.length / size) }, (_, bar) =>
    rounds.slice(bar * size, (bar + 1) * size),
  );
  const mean = (sum(rounds.map(({ tokens }) => tokens.length)) / rounds.length).toFixed(1);
  const chart = bars({
    series: ORIGINS.toReversed().map((origin) => ({
      kind: origin,
      values: groups.map((group) => countOf(group, origin) / group.length),
    })),
    slots: Math.max(groups.length, BARS.least),
    line: 1,
    ends: ["Dashed: plain decoding", counted(rounds.length + 1, "round") + (size > 1 ? `, ${size} to a bar` : "")],
    description: `Tokens in each round along the reply. The mean is ${mean}.`,
  });
  return figure("Tokens a round", `${mean} on average`, chart);
}

/** A guess counts only if those before it were accepted. @param {Round[]} rounds */
function acceptanceByDepth(rounds) {
  const items = [];
  for (let depth = 1; depth <= DEEPEST; depth += 1) {
    const tried = rounds.filter(({ accepted, rejected }) => accepted + Math.min(rejected.length, 1) >= depth).length;
    const right = rounds.filter(({ accepted }) => accepted >= depth).length;
    const title = `Guess ${depth} of a round was accepted ${whole(right)} of ${counted(tried, "time")}.`;
    if (tried) items.push({ share: right / tried, above: percent(right, tried), below: String(depth), title });
  }
  const chart = items.length ? columns(items) : h("p", { class: "note" }, "Nothing was drafted.");
  return figure("Acceptance by depth", "", chart);
}

/** @param {Round[]} rounds @param {Record<string, string>} reasons */
function backOffs(rounds, reasons) {
  return Object.entries(reasons)
    .map(([kind, sentence]) => ({ sentence, count: rounds.filter(({ reason }) => reason === kind).length }))
    .sort((first, second) => second.count - first.count)
    .map(({ sentence, count }) =>
      h("p", { class: "note" }, h("b", {}, `No draft in ${counted(count, "round")}.`), ` ${sentence}`),
    );
}
