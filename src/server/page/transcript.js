import { byId, fromTemplate } from "./dom.js";

const scroller = byId("scroller");
const transcript = byId("transcript");

// The view follows a reply until the reader scrolls up, and again once they are back at the end.
let isFollowing = true;
let lastTop = 0;
let frame = 0;

scroller.addEventListener("scroll", () => {
  const top = scroller.scrollTop;
  if (scroller.scrollHeight - scroller.clientHeight - top < 4) isFollowing = true;
  else if (top < lastTop) isFollowing = false;
  lastTop = top;
});

// Once a frame at most, as reading the height forces a layout.
export function redraw(reply) {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(() => {
    reply.showFigures();
    if (!isFollowing) return;
    scroller.scrollTop = scroller.scrollHeight;
    lastTop = scroller.scrollTop;
  });
}

// Adds the user's `text`, if any, and the reply to it. Returns a function that takes them away again.
export function addTurn(text, reply) {
  const message = fromTemplate("user-template");
  message.textContent = text;
  const elements = text ? [message, reply.element] : [reply.element];
  transcript.append(...elements);
  isFollowing = true;
  redraw(reply);
  return () => {
    for (const element of elements) element.remove();
  };
}

export function clearTranscript() {
  transcript.replaceChildren();
}
