#include "server/openai_answer.h"

#include <fmt/ranges.h>

#include <ctime>
#include <iterator>
#include <random>
#include <ranges>
#include <utility>

#include "base/log.h"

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
  thread_local std::mt19937_64 random(uint64_t{std::random_device()()} << 32 | std::random_device()());
  const char* object = !shape.chat ? "text_completion" : shape.stream ? "chat.completion.chunk" : "chat.completion";
  return fmt::format(R"("id":"{}-{:016x}{:016x}","object":"{}","created":{},"model":{})",
                     shape.chat ? "chatcmpl" : "cmpl", random(), random(), object, std::time(nullptr),
                     json_quoted(model));
}

// No prompt is served from a cache yet.
std::string usage_field(size_t prompt_tokens, size_t completion_tokens) {
  return fmt::format(R"(,"usage":{{"prompt_tokens":{},"completion_tokens":{},"total_tokens":{},)"
                     R"("prompt_tokens_details":{{"cached_tokens":0}}}})",
                     prompt_tokens, completion_tokens, prompt_tokens + completion_tokens);
}

std::string finish_fields(const ReplyEvent& event) {
  const char* finish = !event.finish ? "null" : event.finish == FinishReason::kStop ? R"("stop")" : R"("length")";
  std::string stop = event.stop_string ? json_quoted(*event.stop_string) : "null";
  if (event.stop_token) stop = std::to_string(*event.stop_token);
  return fmt::format(R"("finish_reason":{},"stop_reason":{})", finish, stop);
}

void move_to_end(std::vector<ScoredToken>& from, std::vector<ScoredToken>& to) {
  to.insert(to.end(), std::move_iterator(from.begin()), std::move_iterator(from.end()));
}

}  // namespace

HttpResponse openai_error(const ApiError& error) {
  return {error.status(), fmt::format(R"({{"error":{{"message":{},"type":"{}","param":{},"code":{}}}}})",
                                      json_quoted(error.what()), error_type(error.status()),
                                      error.param().empty() ? "null" : json_quoted(error.param()), error.status())};
}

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
    if (shape_.stream) chunks += take_chunk(choices_[event.choice]);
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
  ReplyEvent& unsent = choice.unsent;
  unsent.choice = event.choice;
  unsent.text += event.text;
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
std::string OpenAiAnswer::chat_content(const Choice& choice) const {
  return fmt::format(R"("{}":{{{}"content":{}}},"logprobs":{})", shape_.stream ? "delta" : "message",
                     choice.started ? "" : R"("role":"assistant",)", json_quoted(choice.unsent.text),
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
                     json_quoted(echoes ? request_.echoed[prompt] + event.text : event.text), logprobs);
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

std::string OpenAiAnswer::choice_json(Choice& choice) const {
  const ReplyEvent& event = choice.unsent;
  std::string json = fmt::format(R"({{"index":{},{},{})", event.choice,
                                 shape_.chat ? chat_content(choice) : completion_content(choice), finish_fields(event));
  if (shows_token_ids_) {
    json +=
        fmt::format(R"(,"token_ids":[{}])", fmt::join(event.tokens | std::views::transform(&ScoredToken::token), ","));
  }
  if (!shape_.chat) json += prompt_fields(choice);
  json += '}';
  return json;
}

std::string OpenAiAnswer::take_chunk(Choice& choice) {
  std::string fields = shape_.chat ? prompt_fields(choice) : "";
  if (shape_.continuous_usage) {
    fields += usage_field(request_.prompts[prompt_of(choice.unsent.choice)].size(), choice.generated);
  }
  std::string chunk = sse(envelope(choice_json(choice), fields));
  choice.unsent = {};
  choice.started = true;
  return chunk;
}

std::string OpenAiAnswer::envelope(std::string_view choices, std::string_view fields) const {
  return fmt::format(R"({{{},"choices":[{}]{}}})", head_, choices, fields);
}

std::string OpenAiAnswer::total_usage() const {
  size_t prompt_tokens = 0;
  size_t completion_tokens = 0;
  for (const auto& prompt : request_.prompts) prompt_tokens += prompt.size();
  for (const Choice& choice : choices_) completion_tokens += choice.generated;
  return usage_field(prompt_tokens, completion_tokens);
}

std::string OpenAiAnswer::whole_answer() {
  std::vector<std::string> choices;
  choices.reserve(choices_.size());
  for (Choice& choice : choices_) choices.push_back(choice_json(choice));
  return envelope(fmt::to_string(fmt::join(choices, ",")),
                  total_usage() + (shape_.chat ? prompt_fields(choices_.front()) : ""));
}

}  // namespace dunlin
