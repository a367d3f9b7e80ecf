#include "server/openai_conversation.h"

#include "server/api_error.h"

namespace dunlin {
namespace {

constexpr size_t kMaxItems = 100'000;  // messages, parts of a message, tools, and calls of a message

Role read_role(const Field& field) {
  const std::string role = *field.required().one_of({"system", "developer", "root", "user", "assistant", "tool"});
  if (role == "user") return Role::kUser;
  if (role == "assistant") return Role::kAssistant;
  if (role == "tool") return Role::kTool;
  return role == "root" ? Role::kRoot : Role::kSystem;
}

std::string read_part(const Field& part) {
  if (part.is_string()) return *part.string();
  const std::string type = *part["type"].required().string();
  if (type == "refusal") return *part["refusal"].required().string();
  if (type != "text" && type != "input_text" && type != "output_text") {
    refuse(part.path(), "`{}` has the type {:.40}, but only text is supported yet", part.path(), type);
  }
  return *part["text"].required().string();
}

std::vector<std::string> read_content(const Field& content) {
  if (content.is_string()) return {*content.string()};
  if (content && !content.json().is_array()) content.must_be("a string or a list of parts");
  std::vector<std::string> texts;
  for (const Field& part : content.items(kMaxItems)) texts.push_back(read_part(part));
  return texts;
}

// The `function` of a tool or a call.
Field read_function(const Field& owner) {
  if (owner["type"].string().value_or("function") != "function") refuse_unbuilt(owner["type"], "other than function");
  return owner["function"].required();
}

Json read_arguments(const Field& arguments) {
  if (!arguments.is_string()) return arguments.object() ? arguments.json() : Json::object();
  const auto& text = arguments.json().get_ref<const std::string&>();
  return text.empty() ? Json::object() : parse_request_json(text, arguments.path());
}

Message read_message(const Field& field) {
  Message message{
      .role = read_role(field["role"]), .texts = read_content(field["content"]), .name = field["name"].string()};
  if (message.role == Role::kTool) message.tool_call_id = field["tool_call_id"].string();
  if (message.role != Role::kAssistant) return message;
  message.reasoning = field[field["reasoning"] ? "reasoning" : "reasoning_content"].string();
  for (const Field& call : field["tool_calls"].items(kMaxItems)) {
    const Field function = read_function(call);
    ToolCall& added = message.tool_calls.emplace_back();
    added.id = call["id"].string().value_or("");
    added.name = *function["name"].required().string();
    added.arguments = read_arguments(function["arguments"]);
  }
  return message;
}

Tool read_tool(const Field& field) {
  const Field function = read_function(field);
  Tool tool{.name = *function["name"].required().string(),
            .description = function["description"].string(),
            .strict = function["strict"].boolean()};
  if (const Json* schema = function["parameters"].object()) tool.parameters = *schema;
  return tool;
}

bool read_forbids_calls(const Field& tool_choice) {
  if (tool_choice &&
      (tool_choice.json().is_object() || tool_choice.one_of({"auto", "none", "required"}) == "required")) {
    refuse_unbuilt(tool_choice, "that forces a call");
  }
  return tool_choice.string() == "none";
}

std::optional<ThinkingMode> read_thinking(const Field& body) {
  const Field variables = body["chat_template_kwargs"];
  for (const Field& field : {variables["thinking_mode"], body["thinking"]["type"]}) {
    if (const auto mode = field.one_of({"enabled", "disabled", "adaptive"})) {
      return mode == "enabled"    ? ThinkingMode::kEnabled
             : mode == "disabled" ? ThinkingMode::kDisabled
                                  : ThinkingMode::kAdaptive;
    }
  }
  if (const auto enabled = variables["enable_thinking"].boolean()) {
    return *enabled ? ThinkingMode::kEnabled : ThinkingMode::kDisabled;
  }
  if (body["reasoning_effort"].string() == "none") return ThinkingMode::kDisabled;
  return std::nullopt;
}

Json read_template_variables(const Field& body) {
  const Field given = body["chat_template_kwargs"];
  for (const char* name : {"messages", "tools", "add_generation_prompt", "continue_final_message"}) {
    if (given[name]) refuse(given[name].path(), "Give `{}` in the request itself, not in `chat_template_kwargs`", name);
  }
  Json variables = given ? given.json() : Json::object();
  const auto effort = body["reasoning_effort"].one_of({"none", "minimal", "low", "medium", "high", "xhigh", "max"});
  if (effort && effort != "none") variables.emplace("reasoning_effort", *effort);
  if (const Field documents = body["documents"]) variables["documents"] = documents.json();
  return variables;
}

}  // namespace

void refuse_unbuilt(const Field& field, std::string_view when) {
  refuse(field.path(), "`{}`{}{} is not supported yet, and ignoring it would change the answer", field.path(),
         when.empty() ? "" : " ", when);
}

Conversation read_conversation(const Field& body) {
  if (body["chat_template"]) refuse_unbuilt(body["chat_template"]);
  Conversation conversation;
  const Field messages = body["messages"];
  for (const Field& message : messages.required().items(kMaxItems))
    conversation.messages.push_back(read_message(message));
  if (conversation.messages.empty()) refuse("messages", "`messages` is empty");
  for (const Field& tool : body["tools"].items(kMaxItems)) conversation.tools.push_back(read_tool(tool));
  conversation.forbid_tool_calls = read_forbids_calls(body["tool_choice"]);
  conversation.thinking = read_thinking(body);
  conversation.template_variables = read_template_variables(body);
  conversation.continue_final_message = body["continue_final_message"].boolean().value_or(false);
  conversation.add_generation_prompt =
      body["add_generation_prompt"].boolean().value_or(!conversation.continue_final_message);
  if (conversation.add_generation_prompt && conversation.continue_final_message) {
    refuse("continue_final_message", "`continue_final_message` and `add_generation_prompt` cannot both be true");
  }
  return conversation;
}

}  // namespace dunlin
