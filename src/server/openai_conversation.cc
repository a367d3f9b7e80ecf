#include "server/openai_conversation.h"

#include "server/api_error.h"
#include "server/request_fields.h"

namespace dunlin {
namespace {

Role read_role(const Field& field) {
  const std::string role = *field.required().one_of({"system", "developer", "root", "user", "assistant", "tool"});
  if (role == "user") return Role::kUser;
  if (role == "assistant") return Role::kAssistant;
  if (role == "tool") return Role::kTool;
  return role == "root" ? Role::kRoot : Role::kSystem;
}

void read_part(const Field& part, Message& message) {
  if (part.is_string()) return message.texts.push_back(*part.string());
  const std::string type = *part["type"].required().string();
  if (type == "image_url" || type == "image" || type == "input_image") return message.add_image(part.path());
  if (type == "file") return message.add_pdf(part.path());
  if (type != "text" && type != "input_text" && type != "output_text" && type != "refusal") {
    refuse(part.path(), "`{}` has the type {:.40}, but only text is supported yet", part.path(), type);
  }
  message.texts.push_back(*part[type == "refusal" ? "refusal" : "text"].required().string());
}

void read_content(const Field& content, Message& message) {
  if (content.is_string()) return read_part(content, message);
  if (content && !content.json().is_array()) content.must_be("a string or a list of parts");
  for (const Field& part : content.items(kMaxItems)) read_part(part, message);
}

// The `function` of a tool or a call.
Field read_function(const Field& owner) {
  if (owner["type"].string().value_or("function") != "function") refuse_unbuilt(owner["type"], "other than function");
  return owner["function"].required();
}

Message read_message(const Field& field) {
  Message message{.role = read_role(field["role"]), .name = field["name"].string()};
  read_content(field["content"], message);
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

void read_tool_choice(const Field& choice, ReplyRules& rules) {
  if (choice && choice.json().is_object()) {
    rules.tool_choice = ToolChoice::kRequired;
    rules.only_tool = read_function(choice)["name"].required().string();
  } else if (const std::string word = choice.one_of({"auto", "none", "required"}).value_or("auto"); word != "auto") {
    rules.tool_choice = word == "none" ? ToolChoice::kNone : ToolChoice::kRequired;
  }
}

ContentFormat read_response_format(const Field& format) {
  using enum ContentFormat::Kind;
  if (!format) return {};
  const std::string type = *format["type"].required().one_of({"text", "json_object", "json_schema", "structural_tag"});
  if (type == "json_schema") return read_schema_format(format["json_schema"].required()["schema"].required());
  if (type == "structural_tag") return {kStructuralTag, format.json().dump()};
  return {type == "text" ? kFree : kJsonObject};
}

// vLLM's field.
std::vector<ContentFormat> read_structured_outputs(const Field& field) {
  using enum ContentFormat::Kind;
  for (const char* name : {"disable_any_whitespace", "disable_additional_properties"}) {
    if (field[name].boolean() == true) refuse_unbuilt(field[name]);
  }
  if (field["whitespace_pattern"]) refuse_unbuilt(field["whitespace_pattern"]);
  std::vector<ContentFormat> formats;
  if (field["json"]) formats.push_back(read_schema_format(field["json"]));
  if (field["json_object"].boolean() == true) formats.push_back({kJsonObject});
  for (const auto& [name, kind] :
       {std::pair{"regex", kRegex}, {"grammar", kEbnf}, {"structural_tag", kStructuralTag}}) {
    if (const auto source = field[name].string()) formats.push_back({kind, *source});
  }
  if (const Field choices = field["choice"]) {
    ContentFormat& format = formats.emplace_back(ContentFormat{kChoice});
    for (const Field& choice : choices.items(kMaxItems)) format.choices.push_back(*choice.required().string());
    if (format.choices.empty()) refuse(choices.path(), "`{}` is empty", choices.path());
  }
  if (formats.empty() && field && !field.json().empty()) {
    refuse(field.path(),
           "`structured_outputs` needs one of json, json_object, regex, choice, grammar and structural_tag");
  }
  return formats;
}

}  // namespace

ContentFormat read_content_format(const Field& body) {
  std::vector<ContentFormat> formats = read_structured_outputs(body["structured_outputs"]);
  ContentFormat openai = read_response_format(body["response_format"]);
  if (formats.empty()) return openai;
  if (formats.size() > 1 || openai.kind != ContentFormat::Kind::kFree) {
    refuse("structured_outputs",
           "`structured_outputs` and `response_format` can give only one constraint between them");
  }
  return std::move(formats.front());
}

Conversation read_conversation(const Field& body) {
  if (body["chat_template"]) refuse_unbuilt(body["chat_template"]);
  Conversation conversation;
  const Field messages = body["messages"];
  for (const Field& message : messages.required().items(kMaxItems))
    conversation.messages.push_back(read_message(message));
  if (conversation.messages.empty()) refuse("messages", "`messages` is empty");
  for (const Field& tool : body["tools"].items(kMaxItems)) conversation.tools.push_back(read_tool(tool));
  read_tool_choice(body["tool_choice"], conversation.rules);
  conversation.rules.parallel_calls = body["parallel_tool_calls"].boolean().value_or(true);
  conversation.rules.content = read_content_format(body);
  read_thinking(body, body["reasoning_effort"], conversation);
  if (const Field documents = body["documents"]) conversation.template_variables["documents"] = documents.json();
  conversation.continue_final_message = body["continue_final_message"].boolean().value_or(false);
  conversation.add_generation_prompt =
      body["add_generation_prompt"].boolean().value_or(!conversation.continue_final_message);
  if (conversation.add_generation_prompt && conversation.continue_final_message) {
    refuse("continue_final_message", "`continue_final_message` and `add_generation_prompt` cannot both be true");
  }
  return conversation;
}

}  // namespace dunlin
