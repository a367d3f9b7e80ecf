#include "server/conversation.h"

#include <algorithm>
#include <ranges>

#include "base/log.h"
#include "server/api_error.h"

namespace dunlin {
namespace {

// Clients send their history again with each turn, so refusing an image there would end the conversation for good.
void check_omissions(const Conversation& conversation) {
  const std::vector<Message>& messages = conversation.messages;
  const auto dialogue = messages | std::views::reverse | std::views::drop(conversation.continue_final_message ? 1 : 0);
  const auto last = std::ranges::find_if(dialogue, [](const Message& message) { return !message.is_instruction(); });
  // Where a tool's result cannot hold an image, agents put it in a user message just after.
  const auto follows_results = [&] { return last + 1 != dialogue.end() && last[1].role == Role::kTool; };
  if (last != dialogue.end() && last->role == Role::kUser && last->first_omission && !follows_results()) {
    const auto& [path, is_pdf] = *last->first_omission;
    // On the first four words, Claude Code takes the thing out of its history.
    refuse(path, "Could not process {}: `{}` is {}, but only text is supported yet", is_pdf ? "PDF" : "image", path,
           is_pdf ? "a PDF" : "an image");
  }
  const auto omitted = std::ranges::count_if(messages, [](auto& message) { return bool(message.first_omission); });
  if (omitted > 0) {
    log::warning(
        R"(Only text is supported: the model sees "image omitted" or "PDF omitted" in {} of the earlier messages and )"
        "tool results",
        omitted);
  }
}

void check_tool_choice(const ReplyRules& rules, const std::vector<Tool>& tools) {
  if (rules.tool_choice != ToolChoice::kRequired) return;
  if (tools.empty()) refuse("tool_choice", "`tool_choice` forces a call, but there are no `tools`");
  if (rules.only_tool && std::ranges::find(tools, *rules.only_tool, &Tool::name) == tools.end()) {
    refuse("tool_choice", "`tool_choice` names the tool `{:.200}`, which is not in `tools`", *rules.only_tool);
  }
}

}  // namespace

void Message::add_image(const std::string& path) {
  texts.emplace_back("[image omitted]");
  if (!first_omission) first_omission = {.path = path};
}

void Message::add_pdf(const std::string& path) {
  texts.emplace_back("[PDF omitted]");
  if (!first_omission) first_omission = {.path = path, .is_pdf = true};
}

void check_answerable(const Conversation& conversation) {
  check_tool_choice(conversation.rules, conversation.tools);
  check_omissions(conversation);
  if (conversation.continue_final_message && conversation.rules.content.kind != ContentFormat::Kind::kFree) {
    refuse("messages", "A format governs a whole reply, so `messages` cannot end with the start of one");
  }
}

}  // namespace dunlin
