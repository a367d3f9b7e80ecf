#include "server/anthropic_conversation.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "server/anthropic_tools.h"
#include "server/api_error.h"
#include "server/request_fields.h"

namespace dunlin {
namespace {

std::string text_of(const Field& field) { return *field.required().string(); }

// A string stands for one text block.
std::vector<Field> blocks_of(const Field& content) {
  if (content.is_string()) return {content};
  if (content && !content.json().is_array()) content.must_be("a string or a list of blocks");
  return content.items(kMaxItems);
}

std::string type_of(const Field& block) { return block.is_string() ? "text" : text_of(block["type"]); }

// Claude Code's line changes between requests, so nothing after it could be cached.
void drop_billing_line(std::string& text) {
  if (text.starts_with("x-anthropic-billing-header")) text.erase(0, text.find_first_not_of('\n', text.find('\n')));
}

bool says_nothing(const Message& message) {
  return std::ranges::all_of(message.texts, &std::string::empty) && message.tool_calls.empty() &&
         message.reasoning.value_or("").empty();
}

std::string read_reasoning(const Field& block) {
  const std::string shown = text_of(block["thinking"]);
  const std::string signature = block["signature"].string().value_or("");
  return shown.empty() && signature.starts_with(kSignaturePrefix) ? signature.substr(kSignaturePrefix.size()) : shown;
}

class MessageReader {
 public:
  explicit MessageReader(AnthropicTools& tools) : tools_(tools) {}

  void read_system(const Field& content);
  void read_user(const Field& content);
  void read_assistant(const Field& content);
  std::vector<Message> finish();

 private:
  void read_block(const Field& block, Message& message);
  void read_source(const Field& block, const std::string& type, Message& message);
  Message read_result(const Field& block);

  AnthropicTools& tools_;
  std::vector<Message> messages_;
  size_t unreadable_blocks_ = 0;
};

void MessageReader::read_block(const Field& block, Message& message) {
  const std::string type = type_of(block);
  if (type == "text") return message.texts.push_back(text_of(block.is_string() ? block : block["text"]));
  if (type == "image") return message.add_image(block.path());
  if (type == "document" || type == "search_result") return read_source(block, type, message);
  if (type == "tool_reference") return message.texts.push_back(tools_.load(text_of(block["tool_name"])));
  if (type == "tool_addition") return message.texts.push_back(tools_.load(text_of(block["tool"]["name"])));
  if (type == "tool_removal") return message.texts.push_back(tools_.withdraw(text_of(block["tool"]["name"])));
  // A conversation that began on Anthropic's servers has these for good.
  if (type != "redacted_thinking" && !type.ends_with("_tool_use") && !type.ends_with("_tool_result")) {
    refuse(block.path(), "`{}` has the type {:.40}, which is not supported there", block.path(), type);
  }
  ++unreadable_blocks_;
}

void MessageReader::read_source(const Field& block, const std::string& type, Message& message) {
  if (block["citations"]["enabled"].boolean() == true) refuse_unbuilt(block["citations"]);
  std::string head = fmt::format("<{}>\n", type);
  Field content = block["content"];
  if (type == "document") {
    const Field source = block["source"].required();
    const std::string kind = *source["type"].required().one_of({"text", "content", "base64", "url", "file"});
    if (kind != "text" && kind != "content") return message.add_pdf(block.path());
    content = source[kind == "text" ? "data" : "content"];
  } else {
    head += fmt::format("source: {}\n", text_of(block["source"]));
  }
  for (const char* label : {"title", "context"}) {
    if (const auto value = block[label].string()) head += fmt::format("{}: {}\n", label, *value);
  }
  message.texts.push_back(std::move(head));
  for (const Field& part : blocks_of(content.required())) {
    read_block(part, message);
    if (!message.texts.back().ends_with('\n')) message.texts.back() += '\n';
  }
  message.texts.push_back(fmt::format("</{}>\n", type));
}

Message MessageReader::read_result(const Field& block) {
  Message result{.role = Role::kTool, .tool_call_id = text_of(block["tool_use_id"])};
  for (const Field& part : blocks_of(block["content"])) read_block(part, result);
  if (block["is_error"].boolean() == true) {  // templates have no place for the flag
    if (result.texts.empty()) result.texts.emplace_back();
    result.texts.front().insert(0, "Error: ");
  }
  return result;
}

// Each block is a paragraph of its own.
void MessageReader::read_system(const Field& content) {
  Message blocks;
  for (const Field& block : blocks_of(content)) read_block(block, blocks);
  std::string joined;
  for (std::string& text : blocks.texts) {
    drop_billing_line(text);
    if (!text.empty()) joined.append(joined.empty() ? "" : "\n\n").append(text);
  }
  if (joined.empty()) return;
  messages_.push_back({.role = Role::kSystem, .texts = {std::move(joined)}, .first_omission = blocks.first_omission});
}

// Results come first, as templates want them next to their calls.
void MessageReader::read_user(const Field& content) {
  const size_t earlier = messages_.size();
  Message rest;
  for (const Field& block : blocks_of(content)) {
    if (type_of(block) == "tool_result") {
      messages_.push_back(read_result(block));
    } else {
      read_block(block, rest);
    }
  }
  if (messages_.size() == earlier || !says_nothing(rest)) messages_.push_back(std::move(rest));
}

void MessageReader::read_assistant(const Field& content) {
  if (messages_.empty() || messages_.back().role != Role::kAssistant) {
    messages_.push_back({.role = Role::kAssistant});
  }
  Message& turn = messages_.back();
  for (const Field& block : blocks_of(content)) {
    const std::string type = type_of(block);
    if (type == "thinking") {
      if (!turn.reasoning) turn.reasoning.emplace();
      *turn.reasoning += read_reasoning(block);
    } else if (type == "tool_use") {
      ToolCall& call = turn.tool_calls.emplace_back();
      call.id = text_of(block["id"]);
      call.name = text_of(block["name"]);
      call.arguments = read_arguments(block["input"]);
    } else {
      read_block(block, turn);
    }
  }
}

std::vector<Message> MessageReader::finish() {
  if (unreadable_blocks_ > 0) {
    log::warning("The model does not see {} of the blocks, which hold redacted thinking or the work of hosted tools",
                 unreadable_blocks_);
  }
  const bool is_empty_prefill =
      !messages_.empty() && messages_.back().role == Role::kAssistant && says_nothing(messages_.back());
  if (is_empty_prefill) messages_.pop_back();
  if (messages_.empty()) refuse("messages", "`messages` is empty");
  return std::move(messages_);
}

ContentFormat read_output_format(const Field& body) {
  const Field format = body["output_format"] ? body["output_format"] : body["output_config"]["format"];
  if (!format) return {};
  format["type"].required().one_of({"json_schema"});
  return read_schema_format(format["schema"]);
}

}  // namespace

AnthropicConversation read_anthropic_conversation(const Field& body) {
  Conversation conversation;
  AnthropicTools tools(body, conversation.rules);
  MessageReader reader(tools);
  reader.read_system(body["system"]);

  const std::vector<Field> messages = body["messages"].required().items(kMaxItems);
  if (messages.empty()) refuse("messages", "`messages` is empty");
  const auto role_of = [](const Field& message) {
    return *message["role"].required().one_of({"user", "assistant", "system"});
  };
  const auto after_last_user = std::ranges::find(messages.rbegin(), messages.rend(), "user", role_of).base();
  Field effort = body["output_config"]["effort"];
  for (auto message = messages.begin(); message != messages.end(); ++message) {
    const std::string role = role_of(*message);
    const Field content = (*message)["content"];
    if (role == "user") {
      reader.read_user(content.required());
    } else if (role == "assistant") {
      reader.read_assistant(content.required());
    } else {
      if (const Field changed = (*message)["output_config"]["effort"]) effort = changed;
      const bool is_passing = (*message)["clear_at"].one_of({"never", "next_user_message"}) == "next_user_message";
      if (!is_passing || message >= after_last_user) reader.read_system(content);
    }
  }
  conversation.messages = reader.finish();
  conversation.tools = tools.listed();

  const Message& last = conversation.messages.back();
  conversation.continue_final_message = last.role == Role::kAssistant && last.tool_calls.empty();
  conversation.add_generation_prompt = last.role != Role::kAssistant;
  conversation.rules.content = read_output_format(body);
  read_thinking(body, effort, conversation);
  return {std::move(conversation), tools.callable()};
}

}  // namespace dunlin
