/** The words for where a token came from. */

/** @import { Origin } from "./conversation.js" */

/** @type {Record<Origin, {name: string, sentence: string}>} */
export const ORIGIN_WORDS = {
  drafter: { name: "Drafter", sentence: "Guessed by the drafter, and confirmed by the model." },
  prompt: { name: "Copied", sentence: "Copied from this conversation, and confirmed by the model." },
  earlier_reply: { name: "Earlier reply", sentence: "Copied from an earlier reply, and confirmed by the model." },
  prediction: { name: "Prediction", sentence: "Taken from the request's prediction, and confirmed by the model." },
  grammar: { name: "Grammar", sentence: "The schema or the tool allowed nothing else here." },
  target: { name: "Model", sentence: "The model's own token. Each round ends with one." },
};
