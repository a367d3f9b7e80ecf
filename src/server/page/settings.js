import { byId } from "./dom.js";

const EXAMPLE_TOOL = {
  type: "function",
  function: {
    name: "get_weather",
    description: "Gives the weather in a city",
    parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
  },
};

export function showSettings(shown) {
  byId("settings").hidden = !shown;
  byId("show-settings").setAttribute("aria-expanded", shown);
}

byId("show-settings").addEventListener("click", () => {
  showSettings(byId("settings").hidden);
  byId("system").focus();
});

byId("example-tool").addEventListener("click", () => {
  const field = byId("tools");
  field.setRangeText(JSON.stringify([EXAMPLE_TOOL], null, 2), 0, 0, "start");
  field.focus();
});

function refuse(field, reason) {
  showSettings(true);
  field.focus();
  throw new Error(`${field.labels[0].textContent}: ${reason}`);
}

function readNumber(field) {
  if (!field.validity.valid) refuse(field, field.validationMessage);
  return field.value === "" ? undefined : field.valueAsNumber;
}

// The text goes out as it was typed: parsing would reorder keys that are numbers, and round long integers.
function readTools(field) {
  if (!field.value.trim()) return "null";
  try {
    JSON.parse(field.value);
  } catch (error) {
    refuse(field, error.message);
  }
  return field.value;
}

// The JSON of a chat request. Throws if a setting is wrong.
export function requestBody(messages) {
  const system = byId("system").value;
  const thinking = byId("thinking").value;
  const fields = JSON.stringify({
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    thinking: thinking ? { type: thinking } : undefined,
    temperature: readNumber(byId("temperature")),
    max_completion_tokens: readNumber(byId("max-tokens")),
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  });
  return `${fields.slice(0, -1)},"tools":${readTools(byId("tools"))}}`;
}
