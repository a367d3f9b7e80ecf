// Every URL is relative, so that the page also works under a proxy's prefix.
import { askForKey, authorization } from "./api_key.js";
import { byId, setText } from "./dom.js";

const RETRY_MS = 500;

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// A proxy's errors are not JSON.
async function errorMessage(response) {
  const body = await response.json().catch(() => null);
  return body?.error?.message ?? `The server answered ${response.status} ${response.statusText}`;
}

// Tries until the server has its model and accepts the key. `sentAt` is the time of the try that succeeded.
async function request(url, options = {}) {
  for (;;) {
    const headers = { ...options.headers, ...(authorization && { authorization }) };
    const sentAt = performance.now();
    const response = await fetch(url, { ...options, headers, cache: "no-store" }).catch(() => {
      setText(byId("status"), "");
      throw new Error("Cannot reach the server.");
    });
    setText(byId("status"), response.status === 503 ? `${await errorMessage(response)}…` : "");
    if (response.ok) return { response, sentAt };
    if (response.status === 401) await askForKey(headers.authorization ?? "", options.signal);
    else if (response.status === 503) await sleep(RETRY_MS);
    else throw new Error(await errorMessage(response));
  }
}

export async function fetchModel() {
  const { response } = await request("v1/models");
  return (await response.json()).data[0];
}

// Returns a function from a gauge's name to its value.
export async function fetchGauges() {
  const { response } = await request("metrics");
  const text = await response.text();
  return (name) => Number(text.match(new RegExp(`^vllm:${name}\\{.*\\} (\\S+)$`, "m"))?.[1]);
}

// Yields each chunk of a reply, with the seconds from the request to its arrival.
export async function* streamChat(body, signal) {
  const headers = { "content-type": "application/json" };
  const { response, sentAt } = await request("v1/chat/completions", { method: "POST", headers, body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the reply ended.");
    const seconds = (performance.now() - sentAt) / 1000;
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield { chunk, seconds };
    }
  }
}
