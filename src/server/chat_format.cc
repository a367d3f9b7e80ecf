#include "server/chat_format.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <unordered_map>

#include "server/api_error.h"
#include "server/request_json.h"

namespace dunlin {
namespace {

constexpr std::array kRoleNames{"root", "system", "user", "assistant", "tool"};
constexpr std::array kThinkingNames{"enabled", "disabled", "adaptive"};

// Templates declare nothing about themselves, so each trait is found by rendering a sample that holds "needle".
bool shows_needle(const ChatTemplate& chat_template, std::string_view variables, std::string_view needle = "needle") {
  try {
    return chat_template.render(parse_request_json(variables)).find(needle) != std::string::npos;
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

Markup own_reasoning(const Tokenizer& tokenizer) {
  for (const Markup markup : {Markup::kMiniMaxM3, Markup::kQwen3}) {
    if (tokenizer.added_token(think_tags(markup).open)) return markup;
  }
  return Markup::kNone;
}

// Some models have Qwen3's <tool_call> token, but another syntax inside it.
Markup own_calls(const ChatTemplate& chat_template, const Tokenizer& tokenizer) {
  if (tokenizer.added_token(kM3Marker)) return Markup::kMiniMaxM3;
  constexpr std::string_view kCall = R"({"messages": [{"role": "user", "content": "a"}, {"role": "assistant",
      "content": "", "tool_calls": [{"type": "function", "function": {"name": "needle", "arguments": {}}}]}]})";
  return shows_needle(chat_template, kCall, "<tool_call>\n{\"name\": \"needle\"") ? Markup::kQwen3 : Markup::kNone;
}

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

Json tools_json(const std::vector<Tool>& tools) {
  Json list = Json::array();
  for (const Tool& tool : tools) {
    Json function = {{"name", tool.name}, {"description", nullptr}};
    if (tool.description) function["description"] = *tool.description;
    function["parameters"] = tool.parameters;
    if (tool.strict) function["strict"] = *tool.strict;
    list.push_back(as_function(std::move(function)));
  }
  return list;
}

}  // namespace

ChatFormat::ChatFormat(ChatTemplate chat_template, const Tokenizer& tokenizer, ChatSettings settings)
    : template_(std::move(chat_template)),
      settings_(std::move(settings)),
      own_reasoning_(own_reasoning(tokenizer)),
      own_calls_(own_calls(template_, tokenizer)),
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
  const auto dialogue = std::ranges::find_if_not(messages, &Message::is_instruction);
  for (const Role role : {Role::kRoot, Role::kSystem}) {
    std::vector<std::string> texts;
    for (auto leading = messages.begin(); leading != dialogue; ++leading) {
      if ((knows_root_ ? leading->role : Role::kSystem) == role) texts.push_back(join_texts(leading->texts));
    }
    if (!texts.empty()) arranged.push_back({.role = role, .texts = {fmt::to_string(fmt::join(texts, "\n\n"))}});
  }
  for (auto message = dialogue; message != messages.end(); ++message) {
    if (message->is_instruction()) message->role = shows_later_system_ ? Role::kSystem : Role::kUser;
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
  // Given no reasoning, templates split the content at a closing tag, even one that is only quoted.
  if (message.role == Role::kAssistant && !message.reasoning && reasoning_markup() != Markup::kNone &&
      !json["content"].get_ref<const std::string&>().starts_with(think_tags(reasoning_markup()).open)) {
    message.reasoning.emplace();
  }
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

Json ChatFormat::template_variables(Conversation& conversation) const {
  Json variables = std::move(conversation.template_variables);
  for (const auto& [name, value] : settings_.template_variables.items()) variables.emplace(name, Json(value));
  variables["add_generation_prompt"] = conversation.add_generation_prompt;
  if (const auto mode = conversation.thinking) {
    variables["thinking_mode"] = kThinkingNames.at(static_cast<size_t>(*mode));
    if (mode != ThinkingMode::kAdaptive) variables["enable_thinking"] = mode == ThinkingMode::kEnabled;  // Qwen3's name
  }
  if (!conversation.tools.empty()) variables["tools"] = tools_json(conversation.tools);
  Json& messages = variables["messages"] = Json::array();
  for (Message& message : arrange(std::move(conversation.messages))) messages.push_back(to_json(message));
  return variables;
}

// Only the prompt's end counts, as its instructions quote both tags.
ReplyStart ChatFormat::reply_start(std::string_view prompt, bool continues_message) const {
  const Markup markup = reasoning_markup();
  if (markup == Markup::kNone) return ReplyStart::kContent;
  if (markup == Markup::kQwen3) prompt = prompt.substr(0, prompt.find_last_not_of('\n') + 1);
  if (prompt.ends_with(think_tags(markup).open)) return ReplyStart::kReasoning;
  return continues_message || prompt.ends_with(think_tags(markup).close) ? ReplyStart::kContent : ReplyStart::kOpen;
}

ChatPrompt ChatFormat::render(Conversation conversation) const {
  if (!conversation.tools.empty() && !shows_tools_ && conversation.rules.tool_choice != ToolChoice::kNone) {
    refuse("tools", "This model's chat template has no place for `tools`. Leave them out, or serve another model");
  }
  if (!conversation.thinking) conversation.thinking = settings_.thinking;
  std::string text = template_.render(template_variables(conversation), conversation.continue_final_message);

  // M3.1's template ignores the mode.
  if (own_reasoning_ == Markup::kMiniMaxM3 && conversation.add_generation_prompt &&
      conversation.thinking.value_or(ThinkingMode::kAdaptive) != ThinkingMode::kAdaptive) {
    const ThinkTags tags = think_tags(own_reasoning_);
    const std::string_view prefix = conversation.thinking == ThinkingMode::kEnabled ? tags.open : tags.close;
    if (!text.ends_with(prefix)) text += prefix;
  }
  ReplySyntax syntax{.reasoning = reasoning_markup(),
                     .calls = call_markup(),
                     .start = reply_start(text, conversation.continue_final_message),
                     .tools = std::make_shared<const std::vector<Tool>>(std::move(conversation.tools))};
  return {std::move(text), std::move(syntax)};
}

}  // namespace dunlin
