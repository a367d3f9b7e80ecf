#include "server/responses_answer.h"

#include <fmt/ranges.h>

#include <ctime>
#include <iterator>
#include <optional>
#include <utility>

#include "base/log.h"
#include "server/openai_answer.h"
#include "server/responses_custom_input.h"

namespace dunlin {
namespace {

// Codex's idle timer counts events, and not comments.
constexpr const char* kKeepAlive = "event: keepalive\ndata: {\"type\":\"keepalive\"}\n\n";

struct ItemType {
  std::string_view name;
  std::string_view id_prefix;
  std::string_view stream;  // names its .delta and .done events, and the type of its content part
  std::string_view member;  // holds its text
  bool is_call = false;
};

constexpr ItemType kReasoningItem{"reasoning", "rs_", "reasoning_text", "text"};
constexpr ItemType kMessageItem{"message", "msg_", "output_text", "text"};
constexpr ItemType kFunctionItem{"function_call", "fc_", "function_call_arguments", "arguments", true};
constexpr ItemType kCustomItem{"custom_tool_call", "ctc_", "custom_tool_call_input", "input", true};

struct Item {
  const ItemType* type;
  std::string id = random_id(type->id_prefix);
  std::string text;
  size_t streamed = 0;  // bytes of the text
  std::string place;    // the members by which events refer to it, once it is announced

  // Of a call.
  std::string call_id;
  ClientTool tool;
  CustomInput custom_input;
};

std::string part_json(const Item& item) {
  return fmt::format(R"({{"type":"{}","text":{}{}}})", item.type->stream, json_quoted(item.text),
                     item.type == &kMessageItem ? R"(,"annotations":[],"logprobs":[])" : "");
}

std::string item_json(const Item& item, std::string_view status) {
  std::string members;
  if (item.type->is_call) {
    members = fmt::format(R"("call_id":"{}","name":{},"{}":{})", item.call_id, json_quoted(item.tool.name),
                          item.type->member, json_quoted(item.text));
    if (!item.tool.name_space.empty()) members += R"(,"namespace":)" + json_quoted(item.tool.name_space);
  } else {
    members =
        fmt::format(R"({},"content":[{}])", item.type == &kMessageItem ? R"("role":"assistant")" : R"("summary":[])",
                    item.text.empty() ? "" : part_json(item));
  }
  return fmt::format(R"({{"type":"{}","id":"{}","status":"{}",{}}})", item.type->name, item.id, status, members);
}

class ResponsesAnswer final : public AnswerWriter {
 public:
  ResponsesAnswer(ResponseShape shape, std::shared_ptr<Responder> client)
      : shape_(std::move(shape)), client_(std::move(client)) {}

  void begin() override;
  void add(std::span<ReplyEvent> events, bool last) override;
  bool report_overflow(const ContextOverflow& overflow) override;

 private:
  void add(const ReplyDelta& delta);
  void add_text(const ItemType& type, std::string_view text);
  void open_call(const std::string& function_name);
  void announce();
  void append(std::string_view text);
  void emit_delta();
  void close_item(std::string_view status = "completed");
  void finish(bool is_cut);
  void fail(const ApiError& error, std::string_view code);

  std::string response_json(std::string_view status, std::string_view error = "null") const;
  std::string usage_json() const;
  void emit(std::string_view type, std::string_view members);
  void emit_response(std::string_view type, const std::string& response);
  void emit_text(std::string_view stage, std::string_view member, std::string_view text);
  void flush(bool last) { client_->stream(std::exchange(unsent_, {}), last); }

  const ResponseShape shape_;
  const std::shared_ptr<Responder> client_;
  const std::string id_ = random_id("resp_");
  const std::time_t created_ = std::time(nullptr);

  std::optional<Item> item_;
  std::vector<std::string> output_;  // the items that were closed
  size_t announced_items_ = 0;       // dropped calls too, as clients number the items that they saw start
  size_t output_tokens_ = 0;
  size_t reasoning_tokens_ = 0;
  size_t events_ = 0;
  std::string unsent_;
};

void ResponsesAnswer::begin() {
  if (!shape_.stream) return;
  const std::string response = response_json("in_progress");
  emit_response("response.created", response);
  emit_response("response.in_progress", response);
  flush(false);
  client_->fill_silence(kKeepAlive);
}

void ResponsesAnswer::add(std::span<ReplyEvent> events, bool last) {
  for (const ReplyEvent& event : events) {
    if (event.finish == FinishReason::kError) {
      log::error("A request failed: {}", event.error);
      return fail(ApiError(500, event.error), "server_error");
    }
    output_tokens_ += event.tokens.size();
    reasoning_tokens_ += event.reasoning_tokens;
    for (const ReplyDelta& delta : event.deltas) add(delta);
  }
  if (last) return finish(events.back().finish != FinishReason::kStop);
  emit_delta();
  if (!unsent_.empty()) flush(false);
}

// All but recent versions of Codex take a 400 for a bad request, and compact only after a failed response.
bool ResponsesAnswer::report_overflow(const ContextOverflow& overflow) {
  if (!shape_.stream) return false;
  begin();
  fail(overflow, "context_length_exceeded");
  return true;
}

void ResponsesAnswer::add(const ReplyDelta& delta) {
  using enum ReplyDelta::Kind;
  switch (delta.kind) {
    case kReasoning:
      return add_text(kReasoningItem, delta.text);
    case kContent:
      return add_text(kMessageItem, delta.text);
    case kCallStart:
      return open_call(delta.text);
    case kArguments:
      return append(item_->tool.is_custom ? item_->custom_input.push(delta.text) : delta.text);
    case kCallEnd:
      if (item_->tool.is_custom) append(item_->custom_input.finish());
      return close_item();
    case kCallDropped:
      // Codex runs any call that is done, whatever its status. So this one is never done, and is not in the output.
      emit_delta();
      if (item_ && item_->type->is_call) item_.reset();
      return;
  }
}

void ResponsesAnswer::add_text(const ItemType& type, std::string_view text) {
  if (item_ && item_->type != &type) close_item();
  if (!item_) item_ = Item{.type = &type};
  append(text);
}

void ResponsesAnswer::open_call(const std::string& function_name) {
  close_item();
  ClientTool tool = shape_.tools.client_tool(function_name);
  item_ = Item{
      .type = tool.is_custom ? &kCustomItem : &kFunctionItem, .call_id = random_id("call_"), .tool = std::move(tool)};
}

// This waits for the first text: a client could take a dropped call that has no arguments for one that needs none.
void ResponsesAnswer::announce() {
  if (!item_->place.empty()) return;
  item_->place = fmt::format(R"("item_id":"{}","output_index":{}{})", item_->id, announced_items_++,
                             item_->type->is_call ? "" : R"(,"content_index":0)");
  emit("response.output_item.added",
       fmt::format(R"("output_index":{},"item":{})", announced_items_ - 1, item_json(*item_, "in_progress")));
  if (!item_->type->is_call) {
    emit("response.content_part.added", fmt::format(R"({},"part":{})", item_->place, part_json(*item_)));
  }
}

void ResponsesAnswer::append(std::string_view text) {
  if (text.empty()) return;
  announce();
  item_->text += text;
}

// An event is some 200 bytes longer than its text, so all the steps that are waiting share one.
void ResponsesAnswer::emit_delta() {
  if (!item_ || item_->streamed == item_->text.size()) return;
  emit_text("delta", "delta", std::string_view(item_->text).substr(item_->streamed));
  item_->streamed = item_->text.size();
}

void ResponsesAnswer::close_item(std::string_view status) {
  if (!item_) return;
  announce();
  output_.push_back(item_json(*item_, status));
  if (shape_.stream) {
    emit_delta();
    emit_text("done", item_->type->member, item_->text);
    if (!item_->type->is_call) {
      emit("response.content_part.done", fmt::format(R"({},"part":{})", item_->place, part_json(*item_)));
    }
    emit("response.output_item.done",
         fmt::format(R"("output_index":{},"item":{})", announced_items_ - 1, output_.back()));
  }
  item_.reset();
}

void ResponsesAnswer::finish(bool is_cut) {
  const std::string status = is_cut ? "incomplete" : "completed";
  close_item(status);
  std::string response = response_json(status);
  if (!shape_.stream) return client_->respond({.body = std::move(response)});
  emit_response("response." + status, response);
  flush(true);
}

// The official clients raise for the first event, and Codex reads the second.
void ResponsesAnswer::fail(const ApiError& error, std::string_view code) {
  if (!shape_.stream) return client_->respond(openai_error(error));
  emit_delta();
  const std::string members = fmt::format(R"("code":"{}","message":{})", code, json_quoted(error.what()));
  emit("error", fmt::format(R"({0},"param":null,"error":{{"type":"{1}",{0},"param":null}})", members,
                            error.status() < 500 ? "invalid_request_error" : "server_error"));
  emit_response("response.failed", response_json("failed", '{' + members + '}'));
  flush(true);
}

std::string ResponsesAnswer::response_json(std::string_view status, std::string_view error) const {
  const bool is_cut = status == "incomplete";
  return fmt::format(R"({{"id":"{}","object":"response","created_at":{},"status":"{}","error":{},)"
                     R"("incomplete_details":{},"model":{},"output":[{}],"usage":{},{}}})",
                     id_, created_, status, error, is_cut ? R"({"reason":"max_output_tokens"})" : "null",
                     json_quoted(shape_.model), fmt::join(output_, ","),
                     is_cut || status == "completed" ? usage_json() : "null", shape_.settings);
}

// No prompt is served from a cache yet.
std::string ResponsesAnswer::usage_json() const {
  return fmt::format(R"({{"input_tokens":{},"input_tokens_details":{{"cached_tokens":0}},"output_tokens":{},)"
                     R"("output_tokens_details":{{"reasoning_tokens":{}}},"total_tokens":{}}})",
                     shape_.input_tokens, output_tokens_, reasoning_tokens_, shape_.input_tokens + output_tokens_);
}

void ResponsesAnswer::emit(std::string_view type, std::string_view members) {
  if (!shape_.stream) return;
  fmt::format_to(std::back_inserter(unsent_), "event: {0}\ndata: {{\"type\":\"{0}\",\"sequence_number\":{1},{2}}}\n\n",
                 type, events_++, members);
}

void ResponsesAnswer::emit_response(std::string_view type, const std::string& response) {
  emit(type, R"("response":)" + response);
}

void ResponsesAnswer::emit_text(std::string_view stage, std::string_view member, std::string_view text) {
  if (!shape_.stream) return;
  std::string members = fmt::format(R"({},"{}":{})", item_->place, member, json_quoted(text));
  if (item_->type == &kMessageItem) members += R"(,"logprobs":[])";
  if (item_->type == &kFunctionItem && stage == "done") members += R"(,"name":)" + json_quoted(item_->tool.name);
  emit(fmt::format("response.{}.{}", item_->type->stream, stage), members);
}

}  // namespace

std::shared_ptr<AnswerWriter> responses_writer(ResponseShape shape, std::shared_ptr<Responder> client) {
  return std::make_shared<ResponsesAnswer>(std::move(shape), std::move(client));
}

}  // namespace dunlin
