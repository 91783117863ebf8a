/** Builds elements. Text goes in as text nodes, and never as HTML. */

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | undefined>} Attributes */

/** @type {Record<string, string>} */
const ICONS = {
  bolt: "M13 3 5 13.5h6L10 21l9-11h-6.5z",
  check: "m5 12.5 4.5 4.5L19 7.5",
  clip: "M16.5 8v8a4.5 4.5 0 0 1-9 0V6.5a3 3 0 0 1 6 0V16a1.5 1.5 0 0 1-3 0V8",
  close: "m6 6 12 12M18 6 6 18",
  copy: "M9 9h11v11H9zM5.5 15H4V4h11v1.5",
  down: "M12 5v14m-6-6 6 6 6-6",
  download: "M12 4v11m-4.5-4.5L12 15l4.5-4.5M5 19.5h14",
  edit: "m4.5 19.5 1-4.5L16 4.5 19.5 8 9 18.5zM13.5 7l3.5 3.5",
  file: "M6 3.5h8l4 4v13H6zM13.5 3.5V8H18",
  left: "m14.5 6-6 6 6 6",
  menu: "M4 7h16M4 12h16M4 17h16",
  plus: "M12 5v14M5 12h14",
  pulse: "M3 12h4l3-7 4 14 3-7h4",
  retry: "M19 12a7 7 0 1 1-2.5-5.4L19 9m0-4.5V9h-4.5",
  right: "m9.5 6 6 6-6 6",
  search: "M17 11a6 6 0 1 1-12 0 6 6 0 0 1 12 0zm-1.5 4.5L20 20",
  sliders: "M4 8h9m4 0h3M4 16h3m4 0h9M17 8a2 2 0 1 1-4 0 2 2 0 0 1 4 0zm-6 8a2 2 0 1 1-4 0 2 2 0 0 1 4 0z",
  stop: "M6.5 6.5h11v11h-11z",
  tool: "m8 7-5 5 5 5m8-10 5 5-5 5",
  trash: "M5 7h14M10 7V4.5h4V7M7 7l1 13h8l1-13",
  up: "M12 19V5m-6 6 6-6 6 6",
  upload: "M12 15V4M7.5 8.5 12 4l4.5 4.5M5 19.5h14",
};
const TOAST_MILLISECONDS = 8000;
let toastTimer = 0;

/**
 * @template {Element} T
 * @param {T} element
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value !== undefined) element.setAttribute(name, value === true ? "" : String(value));
  }
  for (const child of children) {
    if (child) element.append(child);
  }
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/** @param {string} tag @param {Attributes} attributes @param {Child[]} children */
export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** @param {Element} element @param {Child[]} children */
export function replace(element, ...children) {
  element.replaceChildren();
  fill(element, {}, children);
}

/**
 * Text that has not changed is left alone, so that nothing is laid out again.
 * @param {Node} node
 * @param {string} text
 */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} kind
 */
export function byId(id, kind) {
  const element = document.getElementById(id);
  if (!(element instanceof kind)) throw new Error(`The page has no ${kind.name} called ${id}.`);
  return element;
}

/** @param {string} name */
export function icon(name) {
  return svg("svg", { class: "glyph", viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: ICONS[name] }));
}

/** @param {Attributes} attributes @param {() => unknown} action @param {Child[]} children */
export function button(attributes, action, ...children) {
  const element = h("button", { type: "button", ...attributes }, ...children);
  element.addEventListener("click", action);
  return element;
}

/** @param {string} name @param {string} label @param {() => unknown} action */
export function iconButton(name, label, action) {
  return button({ class: "icon", title: label, "aria-label": label }, action, icon(name));
}

/** @param {string} label @param {() => string} text */
export function copyButton(label, text) {
  const element = iconButton("copy", label, async () => {
    try {
      await copy(text());
    } catch (error) {
      return toast(`The browser did not let the page copy that. ${inWords(error)}`);
    }
    element.focus();
    announce("Copied.");
    replace(element, icon("check"));
    setTimeout(() => replace(element, icon("copy")), 1500);
  });
  return element;
}

/** @param {string} text */
async function copy(text) {
  if (isSecureContext) return navigator.clipboard.writeText(text);
  // A page that came over plain HTTP from another machine has no clipboard API.
  const field = document.body.appendChild(h("textarea", { class: "unseen" }, text));
  field.select();
  document.execCommand("copy");
  field.remove();
}

/** A bar that is filled to a share between 0 and 1. @param {number} share @param {string} kind */
export function meter(share, kind = "") {
  const filled = h("span");
  filled.style.width = `${100 * Math.min(Math.max(share, 0), 1)}%`;
  return h("span", { class: `meter ${kind}`, "aria-hidden": "true" }, filled);
}

/** Tells a screen reader. @param {string} text */
export function announce(text) {
  byId("announcer", HTMLElement).textContent = text;
}

/** @param {string} text @param {Child} action */
export function toast(text, action = null) {
  const element = byId("toast", HTMLElement);
  replace(element, h("span", {}, text), action);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => replace(element), TOAST_MILLISECONDS);
}

/** @param {unknown} error */
export function inWords(error) {
  return error instanceof Error ? error.message : String(error);
}
