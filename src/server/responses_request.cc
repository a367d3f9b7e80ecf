#include "server/responses_request.h"

#include <fmt/ranges.h>

#include <utility>

#include "base/log.h"
#include "server/api_error.h"
#include "server/request_fields.h"
#include "server/responses_answer.h"
#include "server/responses_input.h"

namespace dunlin {
namespace {

void refuse_stored_state(const Field& body) {
  for (const char* name : {"previous_response_id", "conversation", "prompt"}) {
    if (body[name]) refuse(name, "`{}` needs stored state, but this server keeps none. Send it all in `input`", name);
  }
  if (body["background"].boolean() == true) {
    refuse("background", "`background` needs stored state, but this server keeps none. Use `stream`");
  }
}

void refuse_unbuilt_fields(const Field& body) {
  if (body["truncation"].one_of({"auto", "disabled"}) == "auto") refuse_unbuilt(body["truncation"], "of auto");
  if (!body["context_management"].items(kMaxItems).empty()) refuse_unbuilt(body["context_management"]);
  if (body["top_logprobs"].integer(0, INT32_MAX) > 0) refuse_unbuilt(body["top_logprobs"]);
  for (const Field& extra : body["include"].items(kMaxItems)) {
    if (extra.string() == "message.output_text.logprobs") refuse_unbuilt(extra, "for logprobs");
  }
  for (const char* name : {"response_format", "structured_outputs"}) {
    if (body[name]) refuse(name, "This route takes a format in `text.format`, not in `{}`", name);
  }
}

ContentFormat read_text_format(const Field& format) {
  if (!format) return {};
  const std::string type = *format["type"].required().one_of({"text", "json_object", "json_schema"});
  if (type == "json_schema") return read_schema_format(format["schema"]);
  return {type == "text" ? ContentFormat::Kind::kFree : ContentFormat::Kind::kJsonObject};
}

Conversation read_conversation(const Field& body, ResponsesTools& tools) {
  Conversation conversation;
  tools.read(body["tools"]);
  conversation.messages = read_input(body, tools);
  tools.read_choice(body["tool_choice"], conversation.rules);
  conversation.tools = tools.take_functions();
  conversation.rules.parallel_calls = body["parallel_tool_calls"].boolean().value_or(true);
  conversation.rules.content = read_text_format(body["text"]["format"]);
  read_thinking(body, body["reasoning"]["effort"], conversation);
  return conversation;
}

// Codex sends these unasked, so they cannot be refused.
void log_ignored(const Field& body, const ResponsesTools& tools) {
  if (!tools.ignored().empty()) {
    log::warning("The model is not offered tools of these types, which are not supported: {:.200}",
                 json_quoted(fmt::to_string(fmt::join(tools.ignored(), ", "))));
  }
  if (body["text"]["verbosity"].string()) log::warning("`text.verbosity` is not supported, and has no effect");
}

// The members of a response that repeat its request.
std::string echoed_settings(const Field& body, const ReplyOptions& options) {
  std::string members =
      fmt::format(R"("store":false,"temperature":{},"top_p":{})", options.sampling.temperature, options.sampling.top_p);
  body["metadata"].object();
  for (const auto& [name, unset] : {std::pair{"instructions", "null"},
                                    {"max_output_tokens", "null"},
                                    {"metadata", "{}"},
                                    {"parallel_tool_calls", "true"},
                                    {"reasoning", "null"},
                                    {"text", R"({"format":{"type":"text"}})"},
                                    {"tool_choice", R"("auto")"},
                                    {"tools", "[]"}}) {
    members += fmt::format(R"(,"{}":{})", name, body[name] ? body[name].json().dump() : unset);
  }
  return members;
}

}  // namespace

Generation read_responses_request(const Field& body, const ServedModel& model, std::shared_ptr<Responder> client) {
  refuse_stored_state(body);
  refuse_unbuilt_fields(body);
  ResponseShape shape{.model = model.names().front(), .stream = body["stream"].boolean().value_or(false)};
  Generation generation{.options = read_sampling(body, model)};
  ReplyOptions& options = generation.options;
  options.default_max_tokens = static_cast<int>(body["max_output_tokens"].integer(1, INT32_MAX).value_or(INT32_MAX));

  model.chat_format_for("input");
  Conversation conversation = read_conversation(body, shape.tools);
  shape.input_tokens = generation.prompts.emplace_back(model.prepare_chat(std::move(conversation), options)).size();
  log_ignored(body, shape.tools);
  shape.settings = echoed_settings(body, options);
  generation.writer = responses_writer(std::move(shape), std::move(client));
  return generation;
}

}  // namespace dunlin
