/** The box that a message is typed in, with its attachments. What is typed outlasts a reload and an error. */

import { isPicture, readAttachment, showAttachment } from "./attachments.js";
import { connection } from "./connection.js";
import { byId, h, iconButton, inWords, meter, replace } from "./dom.js";
import { whole } from "./format.js";
import { settings } from "./settings.js";
import { growWithText, isSubmitKey } from "./text-box.js";

/** @import { Attachment } from "./conversation.js" */

const DRAFT = "mlxspec-draft";
const NEARLY_FULL = 0.85;

export class Composer {
  #input = byId("input", HTMLTextAreaElement);
  #fit = growWithText(this.#input);
  #context = byId("context", HTMLElement);
  /** @type {Attachment[]} */
  #attachments = [];
  #reading = Promise.resolve();
  #isBusy = false;
  #onSend;

  /** @param {(text: string, attachments: Attachment[]) => void} onSend @param {() => void} onStop */
  constructor(onSend, onStop) {
    this.#onSend = onSend;
    this.#set(sessionStorage.getItem(DRAFT) ?? "", []);
    addEventListener("pagehide", () => sessionStorage.setItem(DRAFT, this.#input.value));
    this.#input.addEventListener("keydown", (event) => isSubmitKey(event) && this.#send());
    byId("stop", HTMLElement).addEventListener("click", onStop);
    byId("composer", HTMLElement).addEventListener("submit", (event) => {
      event.preventDefault();
      this.#send();
    });
    this.#listenForFiles();
  }

  #listenForFiles() {
    const picker = byId("attach-file", HTMLInputElement);
    byId("attach", HTMLElement).addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      this.#attach([...(picker.files ?? [])]);
      picker.value = "";
    });
    this.#input.addEventListener("paste", (event) => {
      const data = event.clipboardData;
      // Office programs put a picture of the copied text beside it.
      if (!data?.files.length || (data.types.includes("text/html") && data.types.includes("text/plain"))) return;
      event.preventDefault();
      this.#attach([...data.files]);
    });
    for (const kind of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
      addEventListener(kind, (event) => {
        if (!event.dataTransfer?.types.includes("Files")) return;
        event.preventDefault();
        document.body.classList.toggle("dropping", kind === "dragover");
        if (kind === "drop") this.#attach([...event.dataTransfer.files]);
      });
    }
  }

  /** @param {File[]} files */
  #attach(files) {
    this.#reading = this.#reading.then(async () => {
      const model = connection.model(settings.model);
      const problems = [];
      for (const file of files) {
        try {
          if (isPicture(file) && model?.sees === false) throw new Error(`${model.id} reads only text.`);
          const attachment = await readAttachment(file);
          this.#set(this.#input.value, [...this.#attachments, attachment]);
        } catch (error) {
          problems.push(`${file.name} was not attached. ${inWords(error)}`);
        }
      }
      this.showProblem(problems.join("\n"));
      this.focus();
    });
  }

  async #send() {
    await this.#reading;
    const text = this.#input.value;
    const attachments = this.#attachments;
    if (this.#isBusy || (!text.trim() && !attachments.length)) return;
    this.#set("", []);
    this.#onSend(text, attachments);
  }

  /** @param {string} text @param {Attachment[]} attachments */
  #set(text, attachments) {
    if (this.#input.value !== text) this.#input.value = text;
    this.#fit();
    this.#attachments = attachments;
    const shown = attachments.map((attachment) => {
      const remove = iconButton("close", `Remove ${attachment.name}`, () => {
        this.#set(this.#input.value, attachments.toSpliced(attachments.indexOf(attachment), 1));
        this.focus();
      });
      return h("div", { class: "attached" }, showAttachment(attachment), remove);
    });
    replace(byId("attachments", HTMLElement), ...shown);
  }

  /**
   * Puts a message that got no reply back, before whatever has been typed since.
   * @param {string} text
   * @param {Attachment[]} attachments
   */
  giveBack(text, attachments) {
    this.#set([text, this.#input.value].filter(Boolean).join("\n\n"), [...attachments, ...this.#attachments]);
  }

  /** @param {string} text */
  showProblem(text) {
    const problem = byId("problem", HTMLElement);
    problem.hidden = !text;
    problem.textContent = text;
  }

  /** @param {boolean} isBusy */
  setBusy(isBusy) {
    const stop = byId("stop", HTMLElement);
    if (!isBusy && document.activeElement === stop) this.focus();
    this.#isBusy = isBusy;
    stop.hidden = !isBusy;
    byId("send", HTMLElement).hidden = isBusy;
  }

  /** @param {number} used The conversation's tokens, as of its last reply. */
  showContext(used) {
    const limit = connection.model(settings.model)?.context;
    if (!limit || !used) return replace(this.#context);
    const bar = meter(used / limit, used > NEARLY_FULL * limit ? "full" : "plain");
    replace(this.#context, `Context: ${whole(used)} of ${whole(limit)}`, bar);
  }

  /** On a phone, the keyboard would cover the reply. */
  focus() {
    if (!matchMedia("(pointer: coarse)").matches) this.#input.focus();
  }
}
