/** The first screen: how speculation works, and prompts that show it. */

import { button, h } from "./dom.js";

const CODE = `def total_price(items, tax_rate):
    """Return the price of all items, with tax."""
    t = 0
    for item in items:
        if item.quantity > 0:
            t += item.price * item.quantity
    return round(t * (1 + tax_rate), 2)`;
const LETTER =
  "Dear Ms Okafor, thank you for you're order of twelve garden chairs. They will leave our warehouse on Monday, and " +
  "should arive by the end of the week. If anything is damaged, write to us within thirty days and we will replace it.";
const PROMPTS = [
  {
    title: "Edit some code",
    note: "Most of it is copied, so this gains most",
    text: `Rename the variable t to subtotal, and give the whole function.\n\n\`\`\`python\n${CODE}\n\`\`\``,
  },
  {
    title: "Proofread a letter",
    note: "Watch it resume after each correction",
    text: `Correct the spelling, and give the whole letter:\n\n${LETTER}`,
  },
  {
    title: "Write a function",
    note: "New code is fairly easy to guess",
    text: "Write a Python function that merges two sorted lists, with a docstring.",
  },
  {
    title: "Tell a story",
    note: "Prose is hard to guess, so it may back off",
    text: "Tell a story of about 120 words about a lighthouse keeper who is afraid of the dark.",
  },
];
// This is an illustration, and no model's reply.
const ROUNDS = [
  { accepted: ["The", " quick", " brown"], rejected: " dog", own: " fox" },
  { accepted: [" jumps", " over", " the", " lazy"], rejected: "", own: " dog" },
];

function illustration() {
  const rounds = ROUNDS.map(({ accepted, rejected, own }, index) => {
    const tokens = accepted.map((text) => h("span", { class: "token drafter" }, text));
    const line = h("div", {}, ...tokens, rejected && h("del", {}, rejected), h("span", { class: "token target" }, own));
    return h("div", { class: "pass" }, line, h("small", {}, `Round ${index + 1}`));
  });
  return h(
    "figure",
    { class: "illustration" },
    h("div", { class: "passes" }, ...rounds),
    h(
      "figcaption",
      {},
      "A cheap drafter ",
      h("span", { class: "token drafter" }, "guesses"),
      " ahead. The model checks a whole round of guesses at once, drops the ",
      h("del", {}, "wrong"),
      " ones and adds a token of ",
      h("span", { class: "token target" }, "its own"),
      ". Here, two rounds give nine tokens.",
    ),
  );
}

/** @param {(text: string) => void} onTry */
export function welcome(onTry) {
  const cards = PROMPTS.map(({ title, note, text }) =>
    button({ class: "prompt-card" }, () => onTry(text), h("b", {}, title), h("span", {}, note)),
  );
  return h(
    "div",
    { class: "welcome" },
    h("h2", {}, "The same words, sooner"),
    illustration(),
    h("h3", {}, "Try one, and watch the drafting"),
    h("div", { class: "prompt-cards" }, ...cards),
  );
}
