#include "server/openai_request.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <map>

#include "server/api_error.h"
#include "server/conversation.h"
#include "server/openai_conversation.h"

namespace dunlin {
namespace {

constexpr int kMaxChoicesPerPrompt = 128;
constexpr size_t kMaxChoices = 1024;
constexpr size_t kMaxStopStrings = 64;
constexpr size_t kMaxStopBytes = 1024;
constexpr size_t kMaxListedTokens = 1024;  // in logit_bias, and in stop_token_ids
constexpr double kGreedyBelow = 1e-5;
constexpr float kBanningBias = -1e30;  // beyond any temperature or penalty
constexpr int kDefaultCompletionTokens = 16;

bool asks_for_something(const Field& field) {
  if (!field) return false;
  const Json& value = field.json();
  if (value.is_boolean()) return value.get<bool>();
  return value.is_string() ? !value.get_ref<const std::string&>().empty() : !value.empty();
}

// Unknown fields are ignored, but these are known to change the answer.
void refuse_unbuilt_fields(const Field& body) {
  for (const char* name :
       {"structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag",
        "bad_words", "allowed_token_ids", "logits_processors", "use_beam_search", "suffix", "prompt_embeds",
        "thinking_token_budget", "functions", "audio", "kv_transfer_params"}) {
    if (asks_for_something(body[name])) refuse_unbuilt(body[name]);
  }
  if (body["web_search_options"]) refuse_unbuilt(body["web_search_options"]);
  if (const Field format = body["response_format"]; format && format["type"].required().string() != "text") {
    refuse_unbuilt(format, "other than text");
  }
}

void read_logit_bias(const Field& field, int vocab_size, SamplingParams& sampling) {
  if (!field.object()) return;
  if (field.json().size() > kMaxListedTokens) refuse(field.path(), "`logit_bias` has over {} tokens", kMaxListedTokens);
  std::map<TokenId, float> biases;
  for (const auto& [key, value] : field.json().get_ref<const Json::object_t&>()) {
    TokenId token = -1;
    const char* end = key.data() + key.size();
    if (std::from_chars(key.data(), end, token).ptr != end || token < 0 || token >= vocab_size) {
      refuse(field.path(), "The keys of `logit_bias` must be token ids from 0 to {}, not {:.40}", vocab_size - 1, key);
    }
    biases[token] = static_cast<float>(std::clamp(*field[key].required().number(-INFINITY, INFINITY), -100.0, 100.0));
  }
  sampling.logit_bias.assign(biases.begin(), biases.end());
}

void read_sampling(const Field& body, int vocab_size, SamplingParams& sampling) {
  const auto read = [&](const char* name, double least, double most, float& value) {
    value = static_cast<float>(body[name].number(least, most).value_or(value));
  };
  read("temperature", 0, 1000, sampling.temperature);
  if (sampling.temperature < kGreedyBelow) sampling.temperature = 0;
  read("top_p", 0, 1, sampling.top_p);
  if (sampling.top_p == 0) body["top_p"].must_be("above 0");
  read("min_p", 0, 1, sampling.min_p);
  read("presence_penalty", -2, 2, sampling.presence_penalty);
  read("frequency_penalty", -2, 2, sampling.frequency_penalty);
  read("repetition_penalty", 0.001, 1000, sampling.repetition_penalty);
  const int64_t top_k = body["top_k"].integer(-1, INT32_MAX).value_or(sampling.top_k);
  sampling.top_k = top_k > 0 && top_k < vocab_size ? static_cast<int>(top_k) : 0;
  read_logit_bias(body["logit_bias"], vocab_size, sampling);
}

void read_stops(const Field& body, const ServedModel& model, ReplyOptions& options) {
  const Field stop = body["stop"];
  for (const Field& item : stop.is_string() ? std::vector{stop} : stop.items(kMaxStopStrings)) {
    model.tokenizer_for("stop");
    const std::string& text = options.text.stop.emplace_back(*item.string());
    if (text.empty() || text.size() > kMaxStopBytes) item.must_be(fmt::format("of 1 to {} bytes", kMaxStopBytes));
  }
  options.sampling.stop_tokens = body["stop_token_ids"].token_ids(model.limits().vocab_size);
  if (options.sampling.stop_tokens.size() > kMaxListedTokens) {
    refuse("stop_token_ids", "`stop_token_ids` has over {} tokens", kMaxListedTokens);
  }
  options.sampling.min_tokens = static_cast<int>(body["min_tokens"].integer(0, INT32_MAX).value_or(0));
  options.ignore_eos = body["ignore_eos"].boolean().value_or(false);
  options.text.include_stop_string = body["include_stop_str_in_output"].boolean().value_or(false);
}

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
  refuse_unbuilt_fields(body);
  CompletionRequest request{.options = model.default_options(), .shape = read_shape(body)};
  ReplyOptions& options = request.options;
  read_sampling(body, model.limits().vocab_size, options.sampling);
  read_stops(body, model, options);
  options.sampling.prompt_logprobs = request.shape.prompt_logprobs;
  options.text.skip_special_tokens = body["skip_special_tokens"].boolean().value_or(true);
  options.choices = static_cast<int>(body["n"].integer(1, kMaxChoicesPerPrompt).value_or(1));
  if (body["best_of"].integer(1, INT32_MAX) > options.choices) refuse_unbuilt(body["best_of"], "above `n`");
  if (const auto seed = body["seed"].integer(INT64_MIN, INT64_MAX); seed != -1) options.seed = seed;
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

std::vector<TokenId> encode_chat(Conversation conversation, const Field& body, const ServedModel& model) {
  const std::string prompt = model.chat_format_for("messages").render(std::move(conversation));
  return model.tokenizer()->encode(prompt, body["add_special_tokens"].boolean().value_or(false));
}

std::vector<Field> split_batch(const Field& prompt) {
  const Json& value = prompt.required().json();
  if (!value.is_string() && !value.is_array()) prompt.must_be("a string, a list of token ids, or a list of either");
  return value.is_string() || value.empty() || value.front().is_number() ? std::vector{prompt}
                                                                         : prompt.items(kMaxChoices);
}

void ban(TokenId token, SamplingParams& sampling) {
  std::erase_if(sampling.logit_bias, [token](const auto& entry) { return entry.first == token; });
  sampling.logit_bias.emplace_back(token, kBanningBias);
}

}  // namespace

CompletionRequest read_completion_request(const Field& body, const ServedModel& model) {
  CompletionRequest request = read_common(body, model, body["max_tokens"]);
  request.options.default_max_tokens = kDefaultCompletionTokens;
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
  const ChatFormat& format = model.chat_format_for("messages");
  const Field max_tokens = body["max_completion_tokens"] ? body["max_completion_tokens"] : body["max_tokens"];
  CompletionRequest request = read_common(body, model, max_tokens);
  request.shape.chat = true;
  if (request.shape.echo) refuse_unbuilt(body["echo"], "in a chat");
  if (body["include_reasoning"].boolean() == false) refuse_unbuilt(body["include_reasoning"], "set to false");

  const int alternatives = std::max(read_logprob_count(body["top_logprobs"]), 0);
  if (body["logprobs"].boolean().value_or(false)) {
    request.options.sampling.logprobs = request.shape.logprobs = alternatives;
  } else if (alternatives > 0) {
    refuse("top_logprobs", "`top_logprobs` needs `logprobs` set to true");
  }

  Conversation conversation = read_conversation(body);
  if (const auto marker = format.tool_marker();
      conversation.forbid_tool_calls && marker && *marker < model.limits().vocab_size) {
    ban(*marker, request.options.sampling);
  }
  truncate_prompt(body, model, request.options,
                  request.prompts.emplace_back(encode_chat(std::move(conversation), body, model)));
  return request;
}

std::vector<TokenId> read_tokenize_request(const Field& body, const ServedModel& model) {
  if (body["messages"]) return encode_chat(read_conversation(body), body, model);
  return encode_prompt(body["prompt"], body, model);
}

}  // namespace dunlin
