export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

// Screen readers announce a live region whenever it is written, even with the same words.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Safari ends a composition before the key that confirms it arrives, and marks that key only with code 229.
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
