#include "server/anthropic_request.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "server/anthropic_answer.h"
#include "server/anthropic_conversation.h"
#include "server/api_error.h"
#include "server/request_fields.h"

namespace dunlin {
namespace {

// Agents send these with every request, so a refusal would stop them for good.
void log_ignored_fields(const Field& body) {
  const auto keeps_everything = [](const Field& edit) { return edit["keep"] && edit["keep"].json() == "all"; };
  if (!std::ranges::all_of(body["context_management"]["edits"].items(kMaxItems), keeps_everything)) {
    log::warning("Ignored `context_management`: the model sees the whole conversation");
  }
  if (!body["mcp_servers"].items(kMaxItems).empty()) log::warning("Ignored `mcp_servers`, as they are hosted tools");
  for (const Field& field : {body["container"], body["output_config"]["task_budget"]}) {
    if (field) log::warning("Ignored `{}`, which is not supported", field.path());
  }
}

void check_prefill(const Conversation& conversation) {
  if (!conversation.add_generation_prompt && !conversation.continue_final_message) {
    refuse("messages", "`messages` ends with a `tool_use` block. Add a user message with its `tool_result`");
  }
}

void check_forced_tool(const ReplyRules& rules, const std::vector<Tool>& callable) {
  const auto fits = [&](const Tool& tool) { return !rules.only_tool || tool.name == rules.only_tool; };
  if (rules.tool_choice == ToolChoice::kRequired && std::ranges::none_of(callable, fits)) {
    refuse("tool_choice", "`tool_choice` forces a tool that `messages` has removed");
  }
}

}  // namespace

Generation read_messages_request(const Field& body, const ServedModel& model, std::shared_ptr<Responder> client) {
  auto [conversation, callable_tools] = read_anthropic_conversation(body);
  check_prefill(conversation);
  log_ignored_fields(body);

  ReplyOptions options = read_sampling(body, model);
  options.default_max_tokens = static_cast<int>(*body["max_tokens"].required().integer(0, INT32_MAX));
  read_stop_strings(body["stop_sequences"], model, options);
  MessageShape shape{
      .model = model.names().front(),
      .stream = body["stream"].boolean().value_or(false),
      .omits_thinking = body["thinking"]["display"].one_of({"summarized", "omitted", "updates"}) == "omitted"};

  std::vector<TokenId> prompt = model.prepare_chat(std::move(conversation), options);
  check_forced_tool(options.rules, callable_tools);
  options.syntax.tools = std::make_shared<const std::vector<Tool>>(std::move(callable_tools));
  shape.input_tokens = prompt.size();

  Generation generation{.options = std::move(options), .writer = message_writer(std::move(shape), std::move(client))};
  generation.prompts.push_back(std::move(prompt));
  return generation;
}

size_t count_message_tokens(const Field& body, const ServedModel& model) {
  const ChatFormat& format = model.chat_format_for("messages");
  const ChatPrompt prompt = format.render(read_anthropic_conversation(body).conversation);
  return model.tokenizer_for("messages").encode(prompt.text, false).size();
}

}  // namespace dunlin
