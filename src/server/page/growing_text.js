// Lengths past which a piece ends at the next line break, at the next space, and anywhere.
const LINE_LIMIT = 2000;
const WORD_LIMIT = 8000;
const HARD_LIMIT = 9000;

// Text that streams into an element. A browser lays a whole paragraph out again when it grows, which over a long reply
// is quadratic. So the text is kept in pieces of bounded length, and only the last one changes.
export class GrowingText {
  text = "";
  #element;
  #piece = null;

  constructor(element) {
    this.#element = element;
  }

  append(text) {
    this.text += text;
    for (let rest = text; rest; ) {
      this.#piece ??= this.#element.appendChild(document.createElement("span")).appendChild(new Text());
      const end = endOfPiece(rest, this.#piece.length);
      this.#piece.appendData(rest.slice(0, end));
      if (end === undefined) return;
      this.#piece = null;
      rest = rest.slice(end);
    }
  }
}

// Where in `text` a piece ends that has `length` characters already, if it does.
function endOfPiece(text, length) {
  let end = 0;
  for (const character of text) {
    end += character.length;
    const limit = character === "\n" ? LINE_LIMIT : character === " " ? WORD_LIMIT : HARD_LIMIT;
    if (length + end >= limit) return end;
  }
  return undefined;
}
