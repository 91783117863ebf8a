/** Calls to the server. Every failure becomes an error whose message can be shown. */

const KEY = "mlxspec-key";
const UNREACHABLE = "The server cannot be reached. Check that mlxspec serve is still running.";

export class KeyError extends Error {}

export function key() {
  return sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY) ?? "";
}

/** @param {string} value @param {boolean} remembered */
export function setKey(value, remembered) {
  sessionStorage.setItem(KEY, value);
  if (remembered) localStorage.setItem(KEY, value);
  else localStorage.removeItem(KEY);
}

/** @param {string} path @param {unknown} [body] @param {AbortSignal} [signal] */
async function send(path, body, signal) {
  // A header is a string of bytes, and the server reads the key as UTF-8.
  const headers = { "content-type": "application/json", "x-api-key": String.fromCharCode(...utf8(key())) };
  const method = body === undefined ? "GET" : "POST";
  const response = await fetch(`page/${path}`, { method, headers, body: JSON.stringify(body), signal }).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (response.status === 401) throw new KeyError("The server wants its key.");
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? `The server answered with status ${response.status}.`);
}

/** @param {string} text */
function utf8(text) {
  return new TextEncoder().encode(text);
}

/** With a body, it is a POST. @param {string} path @param {unknown} [body] */
export async function call(path, body) {
  return (await send(path, body)).json();
}

/** Yields the server-sent events of a reply, up to its end. @param {unknown} body @param {AbortSignal} signal */
export async function* replyEvents(body, signal) {
  const response = await send("chat", body, signal);
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const part = await reader?.read().catch(() => null);
    if (!part || part.done) throw new Error("The connection to the server was lost.");
    const lines = (unread + part.value).split("\n");
    unread = lines.pop() ?? "";
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.type === "error") throw new Error(event.error.message);
      yield event;
      if (event.type === "end") return;
    }
  }
}
