#include "server/responses_input.h"

#include <utility>

#include "base/log.h"
#include "server/api_error.h"
#include "server/request_fields.h"
#include "server/responses_custom_input.h"

namespace dunlin {
namespace {

void read_content(const Field& content, Message& message) {
  if (content.required().is_string()) return message.texts.push_back(*content.string());
  if (!content.json().is_array()) content.must_be("a string or a list of parts");
  for (const Field& part : content.items(kMaxItems)) {
    const std::string type = *part["type"].required().string();
    if (type == "input_image") {
      message.add_image(part.path());
    } else if (type == "input_file") {
      message.add_pdf(part.path());
    } else if (type == "input_text" || type == "output_text" || type == "text" || type == "refusal") {
      message.texts.push_back(*part[type == "refusal" ? "refusal" : "text"].required().string());
    } else {
      refuse(part.path(), "`{}` has the type {:.40}, but only text is supported yet", part.path(), type);
    }
  }
}

std::string joined_texts(const Field& parts) {
  std::string text;
  for (const Field& part : parts.items(kMaxItems)) text += *part["text"].required().string();
  return text;
}

// One reply comes back as several items, which must become one message again to render as it was generated.
class History {
 public:
  void read(const Field& item, const std::string& type);
  void add(Role role, std::string text) { messages_.push_back({.role = role, .texts = {std::move(text)}}); }
  std::vector<Message> finish();

 private:
  Message& reply(bool for_call);
  void read_message(const Field& item);
  void read_reasoning(const Field& item);
  void read_call(const Field& item, Json arguments);

  std::vector<Message> messages_;
  size_t encrypted_items_ = 0;
};

// A second text starts another reply, unless that would part calls from their results.
Message& History::reply(bool for_call) {
  if (!messages_.empty() && messages_.back().role == Role::kAssistant) {
    Message& last = messages_.back();
    if (for_call || last.texts.empty() || !last.tool_calls.empty()) return last;
  }
  return messages_.emplace_back(Message{.role = Role::kAssistant});
}

void History::read_message(const Field& item) {
  const std::string role = *item["role"].required().one_of({"system", "developer", "root", "user", "assistant"});
  if (role == "assistant") return read_content(item["content"], reply(false));
  Message& message = messages_.emplace_back();
  if (role != "user") message.role = role == "root" ? Role::kRoot : Role::kSystem;
  read_content(item["content"], message);
}

// Only another server's items have a summary or a cipher in place of their content.
void History::read_reasoning(const Field& item) {
  std::string text = joined_texts(item["content"]);
  if (text.empty()) text = joined_texts(item["summary"]);
  if (text.empty()) {
    if (item["encrypted_content"]) ++encrypted_items_;
    return;
  }
  std::optional<std::string>& reasoning = reply(false).reasoning;
  if (!reasoning) reasoning.emplace();
  *reasoning += text;
}

void History::read_call(const Field& item, Json arguments) {
  ToolCall call{.id = *item["call_id"].required().string(), .name = read_function_name(item)};
  call.arguments = std::move(arguments);
  reply(true).tool_calls.push_back(std::move(call));
}

void History::read(const Field& item, const std::string& type) {
  if (type == "message") return read_message(item);
  if (type == "reasoning") return read_reasoning(item);
  if (type == "function_call") return read_call(item, read_arguments(item["arguments"]));
  if (type == "custom_tool_call") return read_call(item, {{kCustomParameter, *item["input"].required().string()}});
  if (type == "function_call_output" || type == "custom_tool_call_output") {
    Message result{.role = Role::kTool, .tool_call_id = item["call_id"].string()};
    return read_content(item["output"], messages_.emplace_back(std::move(result)));
  }
  if (type == "item_reference") {
    refuse(item.path(), "`{}` refers to a stored item, but this server stores none. Send the item itself", item.path());
  }
  refuse_unbuilt(item, fmt::format("of the type {:.40}", type));
}

std::vector<Message> History::finish() {
  if (messages_.empty()) refuse("input", "`input` is empty");
  if (encrypted_items_ > 0) {
    log::warning("The model does not see reasoning that another server encrypted (items: {})", encrypted_items_);
  }
  return std::move(messages_);
}

// A message and a reference may leave it out.
std::string read_type(const Field& item) {
  return item["type"].string().value_or(item["id"] && !item["role"] ? "item_reference" : "message");
}

}  // namespace

std::vector<Message> read_input(const Field& body, ResponsesTools& tools) {
  History history;
  if (std::string text = body["instructions"].string().value_or(""); !text.empty()) {
    history.add(Role::kSystem, std::move(text));
  }
  const Field input = body["input"];
  if (input.required().is_string()) {
    history.add(Role::kUser, *input.string());
    return history.finish();
  }
  if (!input.json().is_array()) input.must_be("a string or a list of items");
  for (const Field& item : input.items(kMaxItems)) {
    if (const std::string type = read_type(item); type == "additional_tools") {
      tools.read(item["tools"].required());
    } else {
      history.read(item, type);
    }
  }
  return history.finish();
}

}  // namespace dunlin
