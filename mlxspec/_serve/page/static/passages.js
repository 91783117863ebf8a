/**
 * Finds the passage that a run of tokens was copied from, and lights it up.
 *
 * It searches as lookup does: of the places that have the run, it takes the one whose preceding text matches the
 * reply's for longest. It has only this browser's text, so the server need not send any.
 */

/** @typedef {{label: string, text: string, element: Element | null}} Source */
/** @typedef {{source: Source, start: number, end: number}} Passage */

const CONTEXT = 200; // In characters.
const HIGHLIGHT = "passage";

/** @param {string} run @param {string} before @param {Source[]} sources The latest comes last. */
export function findPassage(run, before, sources) {
  /** @type {Passage | null} */
  let best = null;
  let longest = 0;
  for (const source of run ? sources : []) {
    for (let start = source.text.indexOf(run); start >= 0; start = source.text.indexOf(run, start + 1)) {
      let length = 0;
      const most = Math.min(CONTEXT, start, before.length);
      while (length < most && source.text[start - length - 1] === before[before.length - length - 1]) length += 1;
      if (length >= longest && (length || !start)) {
        best = { source, start, end: start + run.length };
        longest = length;
      }
    }
  }
  return best;
}

/** @param {Passage | null} passage */
export function lightUp(passage) {
  const range = passage?.source.element && rangeOf(passage, passage.source.element);
  if (range) CSS.highlights?.set(HIGHLIGHT, new Highlight(range));
  else CSS.highlights?.delete(HIGHLIGHT);
}

/**
 * An element shows its source without the markup, so each of its letters is matched with the next like one there.
 * @param {Passage} passage
 * @param {Element} element
 */
function rangeOf({ source, start, end }, element) {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  /** @type {Range | null} */
  let range = null;
  let next = 0;
  while (walker.nextNode()) {
    const node = walker.currentNode;
    const text = node.parentElement?.closest("[data-aside], math") ? "" : (node.nodeValue ?? "");
    for (let offset = 0; offset < text.length; offset += 1) {
      const found = text[offset].trim() ? source.text.indexOf(text[offset], next) : -1;
      if (found < 0) continue;
      if (found >= end) return range;
      next = found + 1;
      if (found < start) continue;
      if (!range) {
        range = new Range();
        range.setStart(node, offset);
      }
      range.setEnd(node, offset + 1);
    }
  }
  return range;
}
