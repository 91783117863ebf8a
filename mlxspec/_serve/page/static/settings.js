/** What the user has chosen, and the dialog for it. Whatever is left empty is the server's to decide. */

import { connection } from "./connection.js";
import { newId } from "./conversation.js";
import { byId, h } from "./dom.js";

/**
 * @typedef {object} Settings
 * @property {number} version
 * @property {string} salt With this secret, the server keeps this browser's prompts and replies apart from others'.
 * @property {string} model
 * @property {string} system
 * @property {Record<string, number>} sampling
 * @property {string} thinking
 * @property {string} theme
 * @property {string} extra
 * @property {boolean} showsRejected
 */

const KEY = "mlxspec-settings";
const SAMPLING = [
  { field: "temperature", label: "Temperature", min: 0, max: 5, step: "any", none: "" },
  { field: "top_p", label: "Top-p", min: 0, max: 1, step: "any", none: "" },
  { field: "top_k", label: "Top-k", min: 0, step: 1, none: "" },
  { field: "min_p", label: "Min-p", min: 0, max: 1, step: "any", none: "" },
  { field: "repetition_penalty", label: "Repetition penalty", min: 0, max: 5, step: "any", none: "Off" },
  { field: "presence_penalty", label: "Presence penalty", min: -2, max: 2, step: "any", none: "Off" },
  { field: "max_tokens", label: "Max tokens", min: 1, step: 1, none: "No limit" },
  { field: "thinking_budget", label: "Reasoning budget", min: 0, step: 1, none: "No limit" },
];
const EXAMPLE_TOOL = {
  type: "function",
  function: {
    name: "weather",
    description: "Today's weather in a city.",
    parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
  },
};

const dialog = byId("settings", HTMLDialogElement);
const form = byId("settings-form", HTMLFormElement);
const system = byId("system", HTMLTextAreaElement);
const thinking = byId("thinking", HTMLSelectElement);
const theme = byId("theme", HTMLSelectElement);
const extra = byId("extra", HTMLTextAreaElement);
const numbers = SAMPLING.map(({ field, label, none, ...limits }) => {
  const input = h("input", { type: "number", ...limits });
  byId("sampling", HTMLElement).append(h("label", {}, label, input));
  return { field, none, input };
});

/** @type {Settings} */
export const settings = {
  version: 1,
  salt: newId(),
  model: "",
  system: "",
  sampling: {},
  thinking: "",
  theme: "",
  extra: "",
  showsRejected: false,
};

/** @param {string | null} source @returns {object | null} */
function jsonObject(source) {
  try {
    const value = JSON.parse(source || "{}");
    return typeof value === "object" && !Array.isArray(value) ? value : null;
  } catch {
    return null;
  }
}

/** What other tabs have stored meanwhile is kept. @param {Partial<Settings>} changes */
export function change(changes) {
  Object.assign(settings, jsonObject(localStorage.getItem(KEY)), changes);
  localStorage.setItem(KEY, JSON.stringify(settings));
  document.documentElement.dataset.theme = settings.theme;
  document.documentElement.classList.toggle("shows-rejected", settings.showsRejected);
}

/** The fields of a request, but for its model and messages. */
export function requestFields() {
  const reasoning = settings.thinking ? { enable_thinking: settings.thinking === "on" } : {};
  return { ...settings.sampling, ...reasoning, ...jsonObject(settings.extra), cache_salt: settings.salt };
}

/** @param {string} systemPrompt The open conversation's. @param {(systemPrompt: string) => void} onSave */
export function openSettings(systemPrompt, onSave) {
  const loaded = connection.model(settings.model)?.loaded;
  for (const { field, none, input } of numbers) {
    input.value = String(settings.sampling[field] ?? "");
    input.placeholder = loaded ? String(loaded.settings[field] ?? none) : "The model's own";
  }
  system.value = systemPrompt;
  thinking.value = settings.thinking;
  theme.value = settings.theme;
  setExtra(settings.extra);
  byId("thinking-field", HTMLElement).hidden = loaded?.reasons === false && !settings.thinking;
  byId("more", HTMLDetailsElement).open = Boolean(settings.extra);
  form.onsubmit = () => {
    const given = numbers.filter(({ input }) => input.value);
    change({
      system: system.value.trim(),
      sampling: Object.fromEntries(given.map(({ field, input }) => [field, input.valueAsNumber])),
      thinking: thinking.value,
      theme: theme.value,
      extra: extra.value.trim(),
    });
    onSave(settings.system);
  };
  dialog.showModal();
}

/** @param {string} source */
function setExtra(source) {
  if (extra.value !== source) extra.value = source;
  extra.setCustomValidity(jsonObject(source.trim()) ? "" : "This must be one JSON object.");
}

extra.addEventListener("input", () => setExtra(extra.value));
extra.addEventListener("invalid", () => {
  byId("more", HTMLDetailsElement).open = true;
});
byId("example-tool", HTMLElement).addEventListener("click", () => {
  setExtra(JSON.stringify({ ...jsonObject(extra.value), tools: [EXAMPLE_TOOL] }, null, 2));
});
byId("reset-settings", HTMLElement).addEventListener("click", () => {
  form.reset();
  setExtra("");
});
byId("close-settings", HTMLElement).addEventListener("click", () => dialog.close());
change({});
