import { byId } from "./dom.js";

const form = byId("key-form");
const field = byId("key");

// Empty until the server asks for a key. It is kept only in memory.
export let authorization = "";

form.addEventListener("submit", (event) => {
  event.preventDefault();
  // A header is a string of bytes.
  authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(field.value.trim()))}`;
  form.reset();
  form.hidden = true;
  byId("message").focus();
});

// Resolves once there is something newer to try than `refused`.
export async function askForKey(refused, signal) {
  if (refused !== authorization) return;
  field.labels[0].textContent = refused ? "The server refused that API key." : "This server needs an API key.";
  form.hidden = false;
  field.focus();
  await new Promise((resolve, reject) => {
    form.addEventListener("submit", resolve, { once: true, signal });
    signal?.addEventListener("abort", () => reject(signal.reason));
  });
}
