/** Pictures and text files that go with a message. */

import { h, icon } from "./dom.js";
import { counted } from "./format.js";
import { readText } from "./text-file.js";

/** @import { Attachment } from "./conversation.js" */

const MAX_TEXT_BYTES = 2e6;
const LONGEST_SIDE = 2048; // Every request has all of a conversation's pictures, so larger ones are scaled down.

/** @param {File} file */
export function isPicture(file) {
  return file.type.startsWith("image/") && file.type !== "image/svg+xml";
}

/** @param {File} file @returns {Promise<Attachment>} */
export async function readAttachment(file) {
  if (isPicture(file)) return { kind: "picture", name: file.name, data: await readPicture(file) };
  const text = await readText(file, MAX_TEXT_BYTES);
  if (text.includes("\0") || text.startsWith("%PDF-")) throw new Error("Only pictures and text files can be read.");
  if (!text.trim()) throw new Error("It is empty.");
  return { kind: "text", name: file.name, data: text.replaceAll("\r\n", "\n") };
}

/** Drawing it also turns a photo upright, and leaves out where it was taken. @param {File} file */
async function readPicture(file) {
  const picture = await createImageBitmap(file).catch(() => {
    throw new Error("This browser cannot read the picture. Save it as PNG or JPEG.");
  });
  const scale = Math.min(1, LONGEST_SIDE / Math.max(picture.width, picture.height));
  const canvas = h("canvas", { width: Math.ceil(scale * picture.width), height: Math.ceil(scale * picture.height) });
  canvas.getContext("2d")?.drawImage(picture, 0, 0, canvas.width, canvas.height);
  const isPhoto = ["image/jpeg", "image/heic", "image/heif"].includes(file.type);
  return canvas.toDataURL(isPhoto ? "image/jpeg" : "image/png", 0.92);
}

/** @param {Attachment} attachment */
export function showAttachment({ kind, name, data }) {
  if (kind === "picture") return h("img", { class: "picture", src: data, alt: name, title: name });
  const lines = counted(data.trimEnd().split("\n").length, "line");
  const summary = h("summary", {}, icon("file"), h("span", { class: "name" }, name), h("small", {}, lines));
  return h("details", { class: "file" }, summary, h("pre", { tabindex: 0 }, data));
}
