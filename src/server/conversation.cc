#include "server/conversation.h"

#include <algorithm>
#include <ranges>

#include "base/log.h"
#include "server/api_error.h"

namespace dunlin {
namespace {

// Clients send their history again with each turn, so refusing an image there would end the conversation for good.
void check_images(const std::vector<Message>& messages) {
  const auto dialogue = messages | std::views::reverse;
  const auto last = std::ranges::find_if(dialogue, [](const Message& message) { return !message.is_instruction(); });
  if (last != dialogue.end() && last->role == Role::kUser && last->first_image) {
    refuse(*last->first_image, "`{}` is an image, but only text is supported yet", *last->first_image);
  }
  const auto omitted = std::ranges::count_if(messages, [](auto& message) { return message.first_image.has_value(); });
  if (omitted > 0) {
    log::warning("Images are not supported: the model sees \"image omitted\" in {} earlier message{} or tool result{}",
                 omitted, omitted == 1 ? "" : "s", omitted == 1 ? "" : "s");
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
  if (!first_image) first_image = path;
}

void check_answerable(const Conversation& conversation) {
  check_tool_choice(conversation.rules, conversation.tools);
  check_images(conversation.messages);
}

}  // namespace dunlin
