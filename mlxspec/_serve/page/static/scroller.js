/** Keeps the end of the conversation in view as it grows, until the user scrolls away from it. */

import { byId } from "./dom.js";

const NEAR_END = 24; // In pixels.
const scroller = byId("scroller", HTMLElement);
const latest = byId("latest", HTMLElement);
let follows = true;
let lastTop = 0;

/** @param {boolean} isFollowing */
export function followEnd(isFollowing) {
  follows = isFollowing;
  latest.hidden = true;
  scroller.scrollTop = follows ? scroller.scrollHeight : 0;
  lastTop = scroller.scrollTop;
}

scroller.addEventListener("scroll", () => {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END;
  if (isAtEnd) follows = true;
  else if (scroller.scrollTop < lastTop) follows = false;
  lastTop = scroller.scrollTop;
  latest.hidden = follows || Boolean(scroller.querySelector(".welcome"));
});
latest.addEventListener("click", () => followEnd(true));

const observer = new ResizeObserver(() => follows && followEnd(true));
observer.observe(scroller);
observer.observe(byId("thread", HTMLElement));
