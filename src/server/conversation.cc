#include "server/conversation.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <unordered_map>

#include "server/api_error.h"
#include "server/request_json.h"

namespace dunlin {
namespace {

constexpr std::string_view kThinkOpen = "<mm:think>";
constexpr std::string_view kThinkClose = "</mm:think>";
constexpr std::string_view kToolMarker = "]<]minimax[>[";
constexpr std::array kRoleNames{"root", "system", "user", "assistant", "tool"};
constexpr std::array kThinkingNames{"enabled", "disabled", "adaptive"};

// Templates declare nothing about themselves, so each trait is found by rendering a sample that holds "needle".
bool shows_needle(const ChatTemplate& chat_template, std::string_view variables) {
  try {
    return chat_template.render(parse_request_json(variables)).find("needle") != std::string::npos;
  } catch (const Error&) {
    return false;
  }
}

bool shows_first_role(const ChatTemplate& chat_template, std::string_view role) {
  return shows_needle(
      chat_template,
      fmt::format(R"({{"messages": [{{"role": "{}", "content": "needle"}}, {{"role": "user", "content": "a"}}]}})",
                  role));
}

bool is_instruction(const Message& message) { return message.role == Role::kRoot || message.role == Role::kSystem; }

// A rendered result carries no id, so only its place says which call it answers.
void order_tool_results(std::vector<Message>& messages) {
  for (auto caller = messages.begin(); caller != messages.end(); ++caller) {
    if (caller->tool_calls.size() < 2) continue;
    std::unordered_map<std::string_view, size_t> places;
    for (const ToolCall& call : caller->tool_calls) places.emplace(call.id, places.size());
    const auto end = std::find_if(caller + 1, messages.end(), [](auto& next) { return next.role != Role::kTool; });
    std::ranges::stable_sort(caller + 1, end, {}, [&](const Message& result) {
      const auto found = places.find(result.tool_call_id.value_or(""));
      return found == places.end() ? places.size() : found->second;
    });
  }
}

Json as_function(Json function) {
  Json wrapper = {{"type", "function"}};
  wrapper["function"] = std::move(function);
  return wrapper;
}

Json tools_json(std::vector<Tool>& tools) {
  Json list = Json::array();
  for (Tool& tool : tools) {
    Json function = {{"name", tool.name}, {"description", nullptr}};
    if (tool.description) function["description"] = std::move(*tool.description);
    function["parameters"] = std::move(tool.parameters);
    if (tool.strict) function["strict"] = *tool.strict;
    list.push_back(as_function(std::move(function)));
  }
  return list;
}

}  // namespace

ChatFormat::ChatFormat(ChatTemplate chat_template, const Tokenizer& tokenizer)
    : template_(std::move(chat_template)),
      tool_marker_(tokenizer.added_token(kToolMarker)),
      has_think_tags_(tokenizer.added_token(kThinkOpen).has_value()),
      knows_root_(shows_first_role(template_, "root") && !shows_first_role(template_, "no-such-role")),
      shows_later_system_(shows_needle(template_, R"({"messages": [{"role": "user", "content": "a"},
          {"role": "system", "content": "needle"}, {"role": "user", "content": "b"}]})")),
      shows_tools_(shows_needle(template_, R"({"messages": [{"role": "user", "content": "a"}], "tools": [
          {"type": "function", "function": {"name": "needle", "description": "b", "parameters": {}}}]})")),
      joins_parts_(shows_needle(template_, R"({"messages": [{"role": "user", "content": [
          {"type": "text", "text": "nee"}, {"type": "text", "text": "dle"}]}]})")) {}

std::string ChatFormat::join_texts(std::vector<std::string>& texts) const {
  if (texts.size() == 1) return std::move(texts.front());
  return fmt::to_string(fmt::join(texts, joins_parts_ ? "" : "\n"));
}

// A later instruction stays in its place: moving it to the top would change the prompt's prefix.
std::vector<Message> ChatFormat::arrange(std::vector<Message> messages) const {
  std::vector<Message> arranged;
  const auto dialogue = std::ranges::find_if_not(messages, is_instruction);
  for (const Role role : {Role::kRoot, Role::kSystem}) {
    std::vector<std::string> texts;
    for (auto leading = messages.begin(); leading != dialogue; ++leading) {
      if ((knows_root_ ? leading->role : Role::kSystem) == role) texts.push_back(join_texts(leading->texts));
    }
    if (!texts.empty()) arranged.push_back({.role = role, .texts = {fmt::to_string(fmt::join(texts, "\n\n"))}});
  }
  for (auto message = dialogue; message != messages.end(); ++message) {
    if (is_instruction(*message)) message->role = shows_later_system_ ? Role::kSystem : Role::kUser;
    arranged.push_back(std::move(*message));
  }
  order_tool_results(arranged);
  return arranged;
}

Json ChatFormat::to_json(Message& message) const {
  Json json = {{"role", kRoleNames.at(static_cast<size_t>(message.role))}};
  json["content"] = join_texts(message.texts);
  if (message.name) json["name"] = std::move(*message.name);
  if (message.tool_call_id) json["tool_call_id"] = std::move(*message.tool_call_id);
  if (message.reasoning) json["reasoning_content"] = std::move(*message.reasoning);
  for (ToolCall& call : message.tool_calls) {
    Json function = {{"name", call.name}};
    function["arguments"] = std::move(call.arguments);
    Json entry = as_function(std::move(function));
    entry["id"] = std::move(call.id);
    json["tool_calls"].push_back(std::move(entry));
  }
  return json;
}

std::string ChatFormat::render(Conversation conversation) const {
  if (!conversation.tools.empty() && !shows_tools_ && !conversation.forbid_tool_calls) {
    refuse("tools", "This model's chat template has no place for `tools`. Leave them out, or serve another model");
  }
  const bool forced = conversation.thinking && conversation.thinking != ThinkingMode::kAdaptive;
  const bool thinks = conversation.thinking == ThinkingMode::kEnabled;

  Json& variables = conversation.template_variables;
  variables["add_generation_prompt"] = conversation.add_generation_prompt;
  if (conversation.thinking)
    variables["thinking_mode"] = kThinkingNames.at(static_cast<size_t>(*conversation.thinking));
  if (forced) variables["enable_thinking"] = thinks;  // Qwen3's name
  if (!conversation.tools.empty()) variables["tools"] = tools_json(conversation.tools);
  Json& messages = variables["messages"] = Json::array();
  for (Message& message : arrange(std::move(conversation.messages))) messages.push_back(to_json(message));

  std::string prompt = template_.render(variables, conversation.continue_final_message);
  // M3.1's template ignores the mode.
  const std::string_view prefix = thinks ? kThinkOpen : kThinkClose;
  if (forced && has_think_tags_ && conversation.add_generation_prompt && !prompt.ends_with(prefix)) prompt += prefix;
  return prompt;
}

}  // namespace dunlin
