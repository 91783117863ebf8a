/** Puts the page together, and shows what its address names. */

import { Chat } from "./chat.js";
import { connection } from "./connection.js";
import { byId, h, icon, replace } from "./dom.js";
import { shortName } from "./format.js";
import { ServerView } from "./server.js";
import { change, openSettings, settings } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { store } from "./store.js";

const POLL_MILLISECONDS = 1000;

const chat = new Chat();
const server = new ServerView();
const sidebar = new Sidebar((deleted) => {
  chat.stop(deleted);
  if (deleted === chat.conversation) location.hash = "#/";
});
const models = byId("model", HTMLSelectElement);
const menu = byId("menu", HTMLElement);

function showsServer() {
  return location.hash === "#/server";
}

function route() {
  byId("chat", HTMLElement).hidden = showsServer();
  byId("server", HTMLElement).hidden = !showsServer();
  byId("server-link", HTMLElement).ariaCurrent = showsServer() ? "page" : null;
  setMenu(false);
  if (showsServer()) {
    connection.refresh();
  } else {
    chat.open(store.conversations.get(location.hash.replace("#/chat/", "")));
    chat.composer.focus();
  }
  showTitles();
}

function showTitles() {
  const title = showsServer() ? "Server" : chat.conversation.title || "New chat";
  byId("title", HTMLElement).textContent = title;
  document.title = `${title} · mlxspec`;
  sidebar.show(showsServer() ? "" : chat.conversation.id);
}

function showConnection() {
  const ids = connection.state?.models.map(({ id }) => id) ?? [];
  if (String(ids) !== String([...models.options].map(({ value }) => value))) {
    const names = new Set(ids.map(shortName)).size === ids.length ? ids.map(shortName) : ids;
    replace(models, ...ids.map((id, index) => h("option", { value: id }, names[index])));
  }
  models.hidden = !ids.length;
  models.value = connection.model(settings.model)?.id ?? "";
  const status = byId("connection", HTMLElement);
  status.className = connection.problem ? "tag off" : "tag on";
  status.textContent = connection.problem ? "Offline" : "Online";
  byId("learns", HTMLElement).hidden = !connection.model(settings.model)?.loaded?.learning;
  chat.showContext();
  server.show();
}

/** On a narrow screen, the sidebar is a drawer over the rest. @param {boolean} isOpen */
function setMenu(isOpen) {
  menu.ariaExpanded = String(isOpen);
  document.body.classList.toggle("menu-open", isOpen);
  if (isOpen) byId("new-chat", HTMLElement).focus();
}

/** Only the server's view, and a page that has lost the server, ask again and again. */
async function poll() {
  if (!document.hidden && (showsServer() || connection.problem)) await connection.refresh();
  setTimeout(poll, POLL_MILLISECONDS);
}

for (const element of document.querySelectorAll("[data-icon]")) {
  element.prepend(icon(element.getAttribute("data-icon") ?? ""));
}
menu.addEventListener("click", () => setMenu(true));
byId("scrim", HTMLElement).addEventListener("click", () => setMenu(false));
byId("sidebar", HTMLElement).addEventListener("click", ({ target }) => {
  if (target instanceof Element && target.closest("a")?.hash === location.hash) route();
});
byId("skip", HTMLElement).addEventListener("click", () => byId("input", HTMLElement).focus());
byId("open-settings", HTMLElement).addEventListener("click", () => {
  openSettings(chat.conversation.system, (system) => chat.setSystem(system));
});
models.addEventListener("change", () => {
  change({ model: models.value });
  showConnection();
});
addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.defaultPrevented || document.querySelector("dialog[open]")) return;
  if (menu.ariaExpanded === "true") {
    setMenu(false);
    menu.focus();
  } else if (!showsServer()) {
    chat.stop();
  }
});
addEventListener("hashchange", route);
connection.addEventListener("change", showConnection);
store.addEventListener("change", showTitles);
store.addEventListener("elsewhere", (event) => {
  if (!(event instanceof CustomEvent) || event.detail !== chat.conversation.id) return;
  if (store.conversations.has(event.detail)) chat.refresh();
  else route();
});

await Promise.all([store.open(), connection.refresh()]);
route();
poll();
