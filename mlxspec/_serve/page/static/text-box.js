/** What the boxes that messages are typed in have in common. */

/** Returns a function that fits it to a text that was set from code. @param {HTMLTextAreaElement} field */
export function growWithText(field) {
  const fit = () => {
    field.style.height = "auto";
    if (field.value) field.style.height = `${field.scrollHeight}px`;
  };
  field.addEventListener("input", fit);
  return fit;
}

/**
 * Enter sends, unless it ends an input method's word or is a phone's only way to start a line. If it sends, it is
 * kept from the box.
 * @param {KeyboardEvent} event
 */
export function isSubmitKey(event) {
  const isComposing = event.isComposing || event.keyCode === 229; // Safari reports only the second.
  const submits = event.key === "Enter" && !event.shiftKey && !isComposing && !matchMedia("(pointer: coarse)").matches;
  if (submits) event.preventDefault();
  return submits;
}
