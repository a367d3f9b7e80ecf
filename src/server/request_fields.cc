#include "server/request_fields.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include "server/api_error.h"

namespace dunlin {
namespace {

constexpr size_t kMaxStopStrings = 64;
constexpr size_t kMaxStopBytes = 1024;
constexpr size_t kMaxListedTokens = 1024;  // in logit_bias, and in stop_token_ids
constexpr double kGreedyBelow = 1e-5;

bool asks_for_something(const Field& field) {
  if (!field) return false;
  const Json& value = field.json();
  if (value.is_boolean()) return value.get<bool>();
  return value.is_string() ? !value.get_ref<const std::string&>().empty() : !value.empty();
}

// Unknown fields are ignored, but these are known to change the answer.
void refuse_unbuilt_fields(const Field& body) {
  for (const char* name : {"guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"}) {
    if (asks_for_something(body[name]))
      refuse(name, "`{}` is an old field. Give it in `structured_outputs` of a completion or a chat completion", name);
  }
  for (const char* name : {"bad_words", "allowed_token_ids", "logits_processors", "use_beam_search", "suffix",
                           "prompt_embeds", "functions", "audio", "kv_transfer_params"}) {
    if (asks_for_something(body[name])) refuse_unbuilt(body[name]);
  }
  if (body["web_search_options"]) refuse_unbuilt(body["web_search_options"]);
}

void read_stops(const Field& body, const ServedModel& model, ReplyOptions& options) {
  read_stop_strings(body["stop"], model, options);
  options.sampling.stop_tokens = body["stop_token_ids"].token_ids(model.limits().vocab_size);
  if (options.sampling.stop_tokens.size() > kMaxListedTokens) {
    refuse("stop_token_ids", "`stop_token_ids` has over {} tokens", kMaxListedTokens);
  }
  options.sampling.min_tokens = static_cast<int>(body["min_tokens"].integer(0, INT32_MAX).value_or(0));
  options.ignore_eos = body["ignore_eos"].boolean().value_or(false);
  options.text.include_stop_string = body["include_stop_str_in_output"].boolean().value_or(false);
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

std::optional<ThinkingMode> read_mode(const Field& field) {
  const auto mode = field.one_of({"enabled", "disabled", "adaptive"});
  if (!mode) return std::nullopt;
  if (mode == "adaptive") return ThinkingMode::kAdaptive;
  return mode == "enabled" ? ThinkingMode::kEnabled : ThinkingMode::kDisabled;
}

std::optional<ThinkingMode> read_switch(const Field& field) {
  if (!field) return std::nullopt;
  return *field.boolean() ? ThinkingMode::kEnabled : ThinkingMode::kDisabled;
}

std::optional<ThinkingMode> first_given(std::initializer_list<std::optional<ThinkingMode>> modes) {
  const auto found = std::ranges::find_if(modes, [](const auto& mode) { return mode.has_value(); });
  return found == modes.end() ? std::nullopt : *found;
}

// Without the two that name the thinking mode, which ChatFormat sets from the mode that wins.
Json read_variables(const Field& given) {
  for (const char* name : {"messages", "tools", "add_generation_prompt", "continue_final_message"}) {
    if (given[name]) refuse(given[name].path(), "Give `{}` in the request itself, not in `chat_template_kwargs`", name);
  }
  Json variables = given ? given.json() : Json::object();
  variables.erase("thinking_mode");
  variables.erase("enable_thinking");
  return variables;
}

}  // namespace

void refuse_unbuilt(const Field& field, std::string_view when) {
  refuse(field.path(), "`{}`{}{} is not supported yet, and ignoring it would change the answer", field.path(),
         when.empty() ? "" : " ", when);
}

ReplyOptions read_sampling(const Field& body, const ServedModel& model) {
  refuse_unbuilt_fields(body);
  const int vocab_size = model.limits().vocab_size;
  ReplyOptions options = model.default_options();
  SamplingParams& sampling = options.sampling;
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
  if (const auto seed = body["seed"].integer(INT64_MIN, INT64_MAX); seed != -1) options.seed = seed;
  read_stops(body, model, options);
  options.text.skip_special_tokens = body["skip_special_tokens"].boolean();
  return options;
}

void read_stop_strings(const Field& stop, const ServedModel& model, ReplyOptions& options) {
  for (const Field& item : stop.is_string() ? std::vector{stop} : stop.items(kMaxStopStrings)) {
    model.tokenizer_for(stop.path());
    const std::string& text = options.text.stop.emplace_back(*item.required().string());
    if (text.empty() || text.size() > kMaxStopBytes) item.must_be(fmt::format("of 1 to {} bytes", kMaxStopBytes));
  }
}

Json read_arguments(const Field& arguments) {
  if (!arguments.is_string()) return arguments.object() ? arguments.json() : Json::object();
  const auto& text = arguments.json().get_ref<const std::string&>();
  return text.empty() ? Json::object() : parse_request_json(text, arguments.path(), LongIntegers::kStrings);
}

void read_thinking(const Field& body, const Field& effort, Conversation& conversation) {
  const Field variables = body["chat_template_kwargs"];
  const auto level = effort.one_of({"none", "minimal", "low", "medium", "high", "xhigh", "max"});
  conversation.thinking = first_given({read_mode(variables["thinking_mode"]), read_mode(body["thinking"]["type"]),
                                       read_switch(variables["enable_thinking"]),
                                       level == "none" ? std::optional(ThinkingMode::kDisabled) : std::nullopt});
  conversation.template_variables = read_variables(variables);
  if (level && level != "none") conversation.template_variables.emplace("reasoning_effort", *level);
  const Field budget =
      body["thinking_token_budget"] ? body["thinking_token_budget"] : body["thinking"]["budget_tokens"];
  if (const auto tokens = budget.integer(-1, INT32_MAX); tokens >= 0) {
    conversation.rules.thinking_budget = static_cast<int>(*tokens);
  }
}

void read_default_variables(const Field& variables, ChatSettings& settings) {
  settings.thinking = first_given({read_mode(variables["thinking_mode"]), read_switch(variables["enable_thinking"])});
  settings.template_variables = read_variables(variables);
}

ContentFormat read_schema_format(const Field& schema) {
  if (!schema.required().is_string() && !schema.json().is_object()) schema.must_be("a JSON schema");
  return {ContentFormat::Kind::kJsonSchema,
          (schema.is_string() ? parse_request_json(*schema.string(), schema.path()) : schema.json()).dump()};
}

}  // namespace dunlin
