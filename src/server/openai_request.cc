#include "server/openai_request.h"

#include <algorithm>

#include "server/api_error.h"
#include "server/openai_conversation.h"
#include "server/request_fields.h"

namespace dunlin {
namespace {

constexpr int kMaxChoicesPerPrompt = 128;
constexpr size_t kMaxChoices = 1024;
constexpr int kDefaultCompletionTokens = 16;

int read_logprob_count(const Field& field) {
  return static_cast<int>(field.integer(0, kMaxLogprobs).value_or(kNoLogprobs));
}

AnswerShape read_shape(const Field& body) {
  const Field stream_options = body["stream_options"];
  AnswerShape shape{.stream = body["stream"].boolean().value_or(false),
                    .final_usage = stream_options["include_usage"].boolean().value_or(false),
                    .continuous_usage = stream_options["continuous_usage_stats"].boolean().value_or(false),
                    .prompt_logprobs = read_logprob_count(body["prompt_logprobs"]),
                    .echo = body["echo"].boolean().value_or(false),
                    .token_ids = body["return_token_ids"].boolean().value_or(false),
                    .tokens_as_ids = body["return_tokens_as_token_ids"].boolean().value_or(false)};
  if (shape.stream && shape.prompt_logprobs != kNoLogprobs) {
    refuse("prompt_logprobs", "`prompt_logprobs` cannot be streamed. Leave out `stream`");
  }
  return shape;
}

// The fields that both routes have.
CompletionRequest read_common(const Field& body, const ServedModel& model, const Field& max_tokens) {
  CompletionRequest request{.options = read_sampling(body, model), .shape = read_shape(body)};
  ReplyOptions& options = request.options;
  options.sampling.prompt_logprobs = request.shape.prompt_logprobs;
  options.choices = static_cast<int>(body["n"].integer(1, kMaxChoicesPerPrompt).value_or(1));
  if (body["best_of"].integer(1, INT32_MAX) > options.choices) refuse_unbuilt(body["best_of"], "above `n`");
  const bool scores_prompt = request.shape.echo || request.shape.prompt_logprobs != kNoLogprobs;
  options.max_tokens = max_tokens.integer(scores_prompt ? 0 : 1, INT32_MAX);
  return request;
}

// Keeps the end of the prompt. Says whether it cut anything.
bool truncate_prompt(const Field& body, const ServedModel& model, const ReplyOptions& options,
                     std::vector<TokenId>& prompt) {
  const Field field = body["truncate_prompt_tokens"];
  auto kept = field.integer(-1, INT64_MAX);
  if (kept == 0) field.must_be("positive, or -1 for as many as fit");
  if (kept == -1) kept = std::max(model.limits().max_model_len - options.max_tokens.value_or(1), 1);
  if (!kept || *kept >= std::ssize(prompt)) return false;
  prompt.erase(prompt.begin(), prompt.end() - *kept);
  return true;
}

std::vector<TokenId> encode_prompt(const Field& prompt, const Field& body, const ServedModel& model) {
  return model.tokenizer_for(prompt.path())
      .encode(*prompt.required().string(), body["add_special_tokens"].boolean().value_or(true));
}

std::vector<Field> split_batch(const Field& prompt) {
  const Json& value = prompt.required().json();
  if (!value.is_string() && !value.is_array()) prompt.must_be("a string, a list of token ids, or a list of either");
  return value.is_string() || value.empty() || value.front().is_number() ? std::vector{prompt}
                                                                         : prompt.items(kMaxChoices);
}

}  // namespace

CompletionRequest read_completion_request(const Field& body, const ServedModel& model) {
  CompletionRequest request = read_common(body, model, body["max_tokens"]);
  request.options.default_max_tokens = kDefaultCompletionTokens;
  request.options.rules.content = read_content_format(body);
  if (body["thinking_token_budget"]) refuse_unbuilt(body["thinking_token_budget"], "outside a chat");
  SamplingParams& sampling = request.options.sampling;
  sampling.logprobs = request.shape.logprobs = read_logprob_count(body["logprobs"]);
  if (request.shape.echo) sampling.prompt_logprobs = std::max(sampling.prompt_logprobs, sampling.logprobs);

  const std::vector<Field> prompts = split_batch(body["prompt"]);
  if (prompts.size() * request.options.choices > kMaxChoices) {
    refuse("n", "`n` times the number of prompts is over the limit of {}", kMaxChoices);
  }
  for (const Field& prompt : prompts) {
    auto& tokens = request.prompts.emplace_back(prompt.is_string() ? encode_prompt(prompt, body, model)
                                                                   : prompt.token_ids(model.limits().vocab_size));
    const bool was_cut = truncate_prompt(body, model, request.options, tokens);
    if (!request.shape.echo) continue;
    if (prompt.is_string() && !was_cut) {
      request.echoed.push_back(*prompt.string());
    } else {
      request.echoed.push_back(model.tokenizer() ? model.tokenizer()->decode(tokens, false) : "");
    }
  }
  return request;
}

CompletionRequest read_chat_request(const Field& body, const ServedModel& model) {
  model.chat_format_for("messages");
  const Field max_tokens = body["max_completion_tokens"] ? body["max_completion_tokens"] : body["max_tokens"];
  CompletionRequest request = read_common(body, model, max_tokens);
  request.shape.chat = true;
  if (request.shape.echo) refuse_unbuilt(body["echo"], "in a chat");
  request.shape.reasoning = body["include_reasoning"].boolean().value_or(true);

  const int alternatives = std::max(read_logprob_count(body["top_logprobs"]), 0);
  if (body["logprobs"].boolean().value_or(false)) {
    request.options.sampling.logprobs = request.shape.logprobs = alternatives;
  } else if (alternatives > 0) {
    refuse("top_logprobs", "`top_logprobs` needs `logprobs` set to true");
  }

  auto& prompt = request.prompts.emplace_back(model.prepare_chat(read_conversation(body), request.options,
                                                                 body["add_special_tokens"].boolean().value_or(false)));
  truncate_prompt(body, model, request.options, prompt);
  return request;
}

std::vector<TokenId> read_tokenize_request(const Field& body, const ServedModel& model) {
  if (!body["messages"]) return encode_prompt(body["prompt"], body, model);
  const ChatPrompt prompt = model.chat_format_for("messages").render(read_conversation(body));
  return model.tokenizer_for("messages").encode(prompt.text, body["add_special_tokens"].boolean().value_or(false));
}

}  // namespace dunlin
