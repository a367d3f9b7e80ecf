import { Call } from "./call.js";
import { counted, fromTemplate, setText } from "./dom.js";
import { Figures } from "./figures.js";
import { GrowingText } from "./growing_text.js";

// One reply of the model: its place on the page, and the message that it leaves in the history.
export class Reply {
  element = fromTemplate("reply-template");
  wholeCalls = []; // known once it has ended
  #reasoning = new GrowingText(this.#part(".reasoning"));
  #content = new GrowingText(this.#part(".content"));
  #calls = [];
  #figures = new Figures();
  #summary = this.#part("summary");
  #finishReason = null;

  get isEmpty() {
    return !this.#reasoning.text && !this.#content.text && this.#calls.length === 0;
  }

  add({ choices: [choice], usage }, seconds) {
    const { reasoning, content, tool_calls: calls } = choice?.delta ?? {};
    if (reasoning) {
      this.#summary.parentElement.hidden = false;
      this.#reasoning.append(reasoning);
    }
    if (content) this.#content.append(content);
    for (const { index, id, function: piece } of calls ?? []) {
      if (id) {
        this.#calls[index] = new Call(id, piece.name);
        this.#part(".calls").append(this.#calls[index].element);
      }
      this.#calls[index].arguments.append(piece.arguments ?? "");
    }
    this.#finishReason ??= choice?.finish_reason;
    this.#figures.add(usage, seconds);
  }

  // Formatting costs more than a token does, so it is done once a frame.
  showFigures() {
    setText(this.#part(".figures"), this.#figures.line);
    setText(this.#summary, `Reasoning · ${counted(this.#figures.reasoningTokens, "token")}`);
  }

  // `interruption` says why the stream broke off, if it did.
  end(interruption) {
    this.wholeCalls = this.#calls.filter((call) => call.end());
    let note = this.isEmpty ? "The reply is empty." : "";
    if (this.#finishReason === "length") note = "The reply reached its limit of tokens.";
    this.#part(":scope > .note").textContent = interruption ?? note;
    this.showFigures();
    this.element.setAttribute("aria-busy", false);
  }

  message() {
    return {
      role: "assistant",
      reasoning: this.#reasoning.text || undefined,
      content: this.#content.text,
      tool_calls: this.wholeCalls.length > 0 ? this.wholeCalls.map((call) => call.toolCall()) : undefined,
    };
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }
}
