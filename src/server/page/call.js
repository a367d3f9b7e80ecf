import { fromTemplate } from "./dom.js";
import { GrowingText } from "./growing_text.js";

// A tool call on the page, with the field for its result.
export class Call {
  element = fromTemplate("call-template");
  resultField = this.element.querySelector(".result");
  arguments = new GrowingText(this.element.querySelector(".arguments"));
  #id;
  #name;

  constructor(id, name) {
    this.#id = id;
    this.#name = name;
    this.element.querySelector(".name").textContent = name;
    this.resultField.setAttribute("aria-label", `Result of ${name}`);
  }

  // Returns whether the call is whole. The server leaves the JSON of a cut one unclosed.
  end() {
    try {
      JSON.parse(this.arguments.text);
    } catch {
      this.element.classList.add("cut");
      this.element.querySelector(".note").textContent = "This call was cut short, and is not sent back.";
      return false;
    }
    this.resultField.parentElement.hidden = false;
    return true;
  }

  toolCall() {
    return { id: this.#id, type: "function", function: { name: this.#name, arguments: this.arguments.text } };
  }

  resultMessage() {
    return { role: "tool", tool_call_id: this.#id, content: this.resultField.value };
  }
}
