import { counted } from "./dom.js";

// Over less time, a rate shows only how the network bunched the chunks.
const LEAST_SECONDS = 0.05;

// A reply's speed and token counts, as the browser sees them.
export class Figures {
  #first = null;
  #last = null;

  // `usage` arrived `seconds` after the request.
  add(usage, seconds) {
    this.#last = { ...usage, seconds };
    if (!this.#first || seconds === this.#first.seconds) this.#first = this.#last;
  }

  get reasoningTokens() {
    return this.#last?.completion_tokens_details.reasoning_tokens ?? 0;
  }

  get line() {
    const [first, last] = [this.#first, this.#last];
    if (!last) return "Waiting for the first token…";
    const elapsed = last.seconds - first.seconds;
    const rate = (last.completion_tokens - first.completion_tokens) / elapsed;
    const cached = last.prompt_tokens_details.cached_tokens.toLocaleString("en");
    const parts = [
      `first token ${first.seconds.toFixed(2)} s`,
      elapsed >= LEAST_SECONDS && `${rate.toFixed(1)} tokens/s`,
      counted(last.completion_tokens, "token"),
      `${counted(last.prompt_tokens, "prompt token")}, ${cached} cached`,
    ];
    // A narrow line breaks only between figures.
    return parts
      .filter(Boolean)
      .map((part) => part.replaceAll(" ", "\u00a0"))
      .join(" · ");
  }
}
