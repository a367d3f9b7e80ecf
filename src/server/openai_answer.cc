#include "server/openai_answer.h"

#include <fmt/ranges.h>

#include <ctime>
#include <iterator>
#include <ranges>
#include <utility>

#include "base/log.h"
#include "server/openai_logprobs.h"
#include "server/openai_message.h"

namespace dunlin {
namespace {

constexpr std::string_view kDone = "data: [DONE]\n\n";

std::string sse(std::string_view json) { return fmt::format("data: {}\n\n", json); }

std::string_view error_type(int status) {
  if (status >= 500) return "server_error";
  if (status == 401) return "authentication_error";
  return status == 404 ? "not_found_error" : "invalid_request_error";
}

// The fields that stay the same in every chunk.
std::string answer_head(const AnswerShape& shape, const std::string& model) {
  const char* object = !shape.chat ? "text_completion" : shape.stream ? "chat.completion.chunk" : "chat.completion";
  return fmt::format(R"("id":"{}","object":"{}","created":{},"model":{})",
                     random_id(shape.chat ? "chatcmpl-" : "cmpl-"), object, std::time(nullptr), json_quoted(model));
}

// No prompt is served from a cache yet.
std::string usage_field(size_t prompt_tokens, size_t completion_tokens, size_t reasoning_tokens) {
  return fmt::format(
      R"(,"usage":{{"prompt_tokens":{},"completion_tokens":{},"total_tokens":{},)"
      R"("prompt_tokens_details":{{"cached_tokens":0}},"completion_tokens_details":{{"reasoning_tokens":{}}}}})",
      prompt_tokens, completion_tokens, prompt_tokens + completion_tokens, reasoning_tokens);
}

std::string finish_fields(const ReplyEvent& event, bool has_called) {
  const char* finish = !event.finish ? "null" : event.finish == FinishReason::kStop ? R"("stop")" : R"("length")";
  if (has_called && event.finish == FinishReason::kStop) finish = R"("tool_calls")";
  std::string stop = event.stop_string ? json_quoted(*event.stop_string) : "null";
  if (event.stop_token) stop = std::to_string(*event.stop_token);
  return fmt::format(R"("finish_reason":{},"stop_reason":{})", finish, stop);
}

void move_to_end(std::vector<ScoredToken>& from, std::vector<ScoredToken>& to) {
  to.insert(to.end(), std::move_iterator(from.begin()), std::move_iterator(from.end()));
}

class OpenAiAnswer final : public AnswerWriter {
 public:
  OpenAiAnswer(CompletionRequest request, const ServedModel& model, std::shared_ptr<Responder> client);

  void begin() override {
    if (shape_.stream) client_->stream("", false);
  }
  void add(std::span<ReplyEvent> events, bool last) override;

 private:
  struct Choice {
    ReplyEvent unsent;  // all of it, unless streamed; its deltas go to `text`, or straight into chunks
    WholeReply text;
    StreamedMessage message;
    bool started = false;
    bool has_called = false;
    size_t generated = 0;
    size_t reasoning_tokens = 0;
    size_t text_offset = 0;
  };

  size_t prompt_of(int choice) const { return choice / request_.options.choices; }
  void keep(ReplyEvent& event);
  void send_error(const std::string& message, std::string events);
  std::string chat_content(const Choice& choice, std::string_view message) const;
  std::string completion_content(Choice& choice) const;
  std::string prompt_fields(const Choice& choice) const;
  std::string choice_json(Choice& choice, std::string_view message) const;
  std::string take_chunk(Choice& choice, std::string_view message);
  std::string take_chunks(Choice& choice, std::span<const ReplyDelta> deltas);
  std::string envelope(std::string_view choices, std::string_view fields) const;
  std::string total_usage() const;
  std::string whole_answer();

  const CompletionRequest request_;
  const AnswerShape& shape_ = request_.shape;
  const LogprobWriter logprobs_;
  const bool shows_token_ids_;
  const std::string head_;
  const std::shared_ptr<Responder> client_;
  std::vector<Choice> choices_;
};

OpenAiAnswer::OpenAiAnswer(CompletionRequest request, const ServedModel& model, std::shared_ptr<Responder> client)
    : request_(std::move(request)),
      logprobs_(model.tokenizer() ? &*model.tokenizer() : nullptr, shape_.tokens_as_ids),
      shows_token_ids_(shape_.token_ids || !model.tokenizer()),
      head_(answer_head(shape_, model.names().front())),
      client_(std::move(client)),
      choices_(request_.prompts.size() * request_.options.choices) {}

void OpenAiAnswer::add(std::span<ReplyEvent> events, bool last) {
  std::string chunks;
  for (ReplyEvent& event : events) {
    if (event.finish == FinishReason::kError) return send_error(event.error, std::move(chunks));
    keep(event);
    if (shape_.stream) chunks += take_chunks(choices_[event.choice], event.deltas);
  }
  if (shape_.stream) {
    if (last && shape_.final_usage) chunks += sse(envelope("", total_usage()));
    if (last) chunks += kDone;
    client_->stream(std::move(chunks), last);
  } else if (last) {
    client_->respond({.body = whole_answer()});
  }
}

void OpenAiAnswer::keep(ReplyEvent& event) {
  Choice& choice = choices_[event.choice];
  choice.generated += event.tokens.size();
  choice.reasoning_tokens += event.reasoning_tokens;
  if (!shape_.reasoning) {
    std::erase_if(event.deltas, [](const ReplyDelta& delta) { return delta.kind == ReplyDelta::Kind::kReasoning; });
  }
  for (const ReplyDelta& delta : event.deltas) {
    choice.has_called |= delta.kind == ReplyDelta::Kind::kCallEnd;
    if (!shape_.chat || !shape_.stream) choice.text.add(delta);
  }
  ReplyEvent& unsent = choice.unsent;
  unsent.choice = event.choice;
  move_to_end(event.tokens, unsent.tokens);
  move_to_end(event.prompt_tokens, unsent.prompt_tokens);
  unsent.finish = event.finish;
  unsent.stop_string = std::move(event.stop_string);
  unsent.stop_token = event.stop_token;
}

void OpenAiAnswer::send_error(const std::string& message, std::string events) {
  log::error("A request failed: {}", message);
  HttpResponse response = openai_error(ApiError(500, message));
  if (!shape_.stream) return client_->respond(std::move(response));
  events += sse(response.body);
  events += kDone;
  client_->stream(std::move(events), true);
}

// The role goes with the first token, as benchmark clients time the first chunk.
std::string OpenAiAnswer::chat_content(const Choice& choice, std::string_view message) const {
  return fmt::format(R"("{}":{{{}{}}},"logprobs":{})", shape_.stream ? "delta" : "message",
                     choice.started ? "" : R"("role":"assistant",)", message,
                     shape_.logprobs == kNoLogprobs ? "null" : logprobs_.chat(choice.unsent.tokens, shape_.logprobs));
}

std::string OpenAiAnswer::completion_content(Choice& choice) const {
  const ReplyEvent& event = choice.unsent;
  const size_t prompt = prompt_of(event.choice);
  const bool echoes = shape_.echo && !choice.started;
  std::string logprobs = "null";
  if (shape_.logprobs != kNoLogprobs) {
    std::vector<ScoredToken> tokens = echoes ? event.prompt_tokens : std::vector<ScoredToken>();
    tokens.insert(tokens.end(), event.tokens.begin(), event.tokens.end());
    const auto unscored = std::span(request_.prompts[prompt]).first(echoes ? 1 : 0);
    logprobs = logprobs_.completion(unscored, tokens, shape_.logprobs, choice.text_offset);
  }
  return fmt::format(R"("text":{},"logprobs":{})",
                     json_quoted(echoes ? request_.echoed[prompt] + choice.text.content() : choice.text.content()),
                     logprobs);
}

// A completion has these in each choice, and a chat beside its choices.
std::string OpenAiAnswer::prompt_fields(const Choice& choice) const {
  std::string fields;
  if (choice.started) return fields;
  if (shape_.prompt_logprobs != kNoLogprobs) {
    fields += R"(,"prompt_logprobs":)" + logprobs_.prompt(choice.unsent.prompt_tokens, shape_.prompt_logprobs);
  }
  if (shape_.token_ids) {
    fields +=
        fmt::format(R"(,"prompt_token_ids":[{}])", fmt::join(request_.prompts[prompt_of(choice.unsent.choice)], ","));
  }
  return fields;
}

std::string OpenAiAnswer::choice_json(Choice& choice, std::string_view message) const {
  const ReplyEvent& event = choice.unsent;
  std::string json = fmt::format(R"({{"index":{},{},{})", event.choice,
                                 shape_.chat ? chat_content(choice, message) : completion_content(choice),
                                 finish_fields(event, choice.has_called));
  if (shows_token_ids_) {
    json +=
        fmt::format(R"(,"token_ids":[{}])", fmt::join(event.tokens | std::views::transform(&ScoredToken::token), ","));
  }
  if (!shape_.chat) json += prompt_fields(choice);
  json += '}';
  return json;
}

std::string OpenAiAnswer::take_chunk(Choice& choice, std::string_view message) {
  std::string fields = shape_.chat ? prompt_fields(choice) : "";
  if (shape_.continuous_usage) {
    fields += usage_field(request_.prompts[prompt_of(choice.unsent.choice)].size(), choice.generated,
                          choice.reasoning_tokens);
  }
  std::string chunk = sse(envelope(choice_json(choice, message), fields));
  choice.unsent = {};
  choice.text = {};
  choice.started = true;
  return chunk;
}

// One step can cross from reasoning to content to calls. Its tokens and its finish go with the last of those chunks.
std::string OpenAiAnswer::take_chunks(Choice& choice, std::span<const ReplyDelta> deltas) {
  if (!shape_.chat) return take_chunk(choice, {});
  std::vector<std::string> messages = choice.message.add(deltas);
  if (messages.empty()) messages.emplace_back(R"("content":"")");
  std::string chunks;
  ReplyEvent event = std::move(choice.unsent);
  for (const std::string& message : std::span(messages).first(messages.size() - 1)) {
    choice.unsent = {.choice = event.choice};
    chunks += take_chunk(choice, message);
  }
  choice.unsent = std::move(event);
  return chunks + take_chunk(choice, messages.back());
}

std::string OpenAiAnswer::envelope(std::string_view choices, std::string_view fields) const {
  return fmt::format(R"({{{},"choices":[{}]{}}})", head_, choices, fields);
}

std::string OpenAiAnswer::total_usage() const {
  size_t prompt_tokens = 0;
  size_t completion_tokens = 0;
  size_t reasoning_tokens = 0;
  for (const auto& prompt : request_.prompts) prompt_tokens += prompt.size();
  for (const Choice& choice : choices_) {
    completion_tokens += choice.generated;
    reasoning_tokens += choice.reasoning_tokens;
  }
  return usage_field(prompt_tokens, completion_tokens, reasoning_tokens);
}

std::string OpenAiAnswer::whole_answer() {
  std::vector<std::string> choices;
  choices.reserve(choices_.size());
  const ReplySyntax& syntax = request_.options.syntax;
  const bool is_parsed = syntax.reasoning != Markup::kNone || syntax.calls != Markup::kNone;
  for (Choice& choice : choices_) {
    choices.push_back(choice_json(choice, shape_.chat ? message_fields(choice.text, is_parsed) : ""));
  }
  return envelope(fmt::to_string(fmt::join(choices, ",")),
                  total_usage() + (shape_.chat ? prompt_fields(choices_.front()) : ""));
}

}  // namespace

HttpResponse openai_error(const ApiError& error) {
  const bool overflows = dynamic_cast<const ContextOverflow*>(&error) != nullptr;
  return {error.status(),
          fmt::format(R"({{"error":{{"message":{},"type":"{}","param":{},"code":{}}}}})", json_quoted(error.what()),
                      error_type(error.status()), error.param().empty() ? "null" : json_quoted(error.param()),
                      overflows ? R"("context_length_exceeded")" : std::to_string(error.status()))};
}

Generation openai_generation(CompletionRequest request, const ServedModel& model, std::shared_ptr<Responder> client) {
  const AnswerShape& shape = request.shape;
  Generation generation{
      .prompts = request.prompts,
      .options = request.options,
      .is_bulky = shape.echo || shape.token_ids || std::max(shape.logprobs, shape.prompt_logprobs) != kNoLogprobs};
  generation.writer = std::make_shared<OpenAiAnswer>(std::move(request), model, std::move(client));
  return generation;
}

}  // namespace dunlin
