import { streamChat } from "./api.js";
import { byId, isComposing, setText } from "./dom.js";
import { Reply } from "./reply.js";
import { watchServer } from "./server_state.js";
import { requestBody, showSettings } from "./settings.js";
import { addTurn, clearTranscript, redraw } from "./transcript.js";

const messageField = byId("message");

let history = [];
let openCalls = []; // the calls whose results go with the next request
let running = null; // the turn in flight: `stopper`, and the promise `ended`

const showError = (message) => setText(byId("error"), message);

function showControls() {
  // A button that is hidden would drop the focus.
  if (document.activeElement.closest("#composer")) messageField.focus();
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  byId("send").textContent = openCalls.length > 0 ? "Send results" : "Send";
  for (const call of openCalls) call.resultField.readOnly = Boolean(running);
}

// Returns why the reply broke off, if it did.
async function receive(reply, body, signal) {
  try {
    for await (const { chunk, seconds } of streamChat(body, signal)) {
      reply.add(chunk, seconds);
      redraw(reply);
    }
    return null;
  } catch (error) {
    if (signal.aborted) return "Stopped.";
    showError(error.message);
    return "The reply broke off.";
  }
}

async function takeTurn(text, messages, body, signal) {
  const reply = new Reply();
  const takeBack = addTurn(text, reply);
  messageField.value = "";
  const interruption = await receive(reply, body, signal);
  if (interruption && reply.isEmpty) {
    takeBack();
    messageField.value = [text, messageField.value].filter(Boolean).join("\n");
    return;
  }
  reply.end(interruption);
  redraw(reply);
  history = [...messages, reply.message()];
  openCalls = reply.wholeCalls;
  // Whoever is typing something else keeps the focus.
  if (!messageField.value && !document.activeElement.closest("#settings")) {
    openCalls[0]?.resultField.focus({ preventScroll: true });
  }
}

function send() {
  const text = messageField.value.trim() ? messageField.value : "";
  if (running || (!text && openCalls.length === 0)) return;
  const messages = [...history, ...openCalls.map((call) => call.resultMessage())];
  if (text) messages.push({ role: "user", content: text });
  let body;
  try {
    body = requestBody(messages);
  } catch (error) {
    showError(error.message);
    return;
  }
  showError("");
  // On a narrow screen the settings stand in the transcript's place.
  if (getComputedStyle(byId("scroller")).visibility === "hidden") showSettings(false);
  messageField.focus();
  const stopper = new AbortController();
  const ended = takeTurn(text, messages, body, stopper.signal).finally(() => {
    running = null;
    showControls();
  });
  running = { stopper, ended };
  showControls();
}

const stop = () => running?.stopper.abort();

async function newChat() {
  stop();
  await running?.ended;
  history = [];
  openCalls = [];
  clearTranscript();
  showError("");
  showControls();
  messageField.focus();
}

// Enter moves through the results and then sends. A touch keyboard has no Shift+Enter, so there it adds a line.
function onKey(event) {
  if (isComposing(event)) return;
  if (event.key === "Escape") stop();
  if (event.key !== "Enter" || event.shiftKey || matchMedia("(pointer: coarse)").matches) return;
  const results = openCalls.map((call) => call.resultField);
  if (event.target !== messageField && !results.includes(event.target)) return;
  event.preventDefault();
  if (event.repeat) return;
  const next = event.target === messageField ? null : results[results.indexOf(event.target) + 1];
  if (next) next.focus();
  else send();
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
byId("stop").addEventListener("click", stop);
byId("new-chat").addEventListener("click", newChat);
document.addEventListener("keydown", onKey);
watchServer();
