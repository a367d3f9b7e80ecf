#include "server/served_model.h"

#include <algorithm>
#include <utility>

#include "server/api_error.h"

namespace dunlin {
namespace {

// Output `index` of the SplitMix64 stream that starts at `seed`.
uint64_t derive_seed(uint64_t seed, uint64_t index) {
  uint64_t bits = seed + (index + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

}  // namespace

ServedModel::ServedModel(ModelCard card, std::unique_ptr<Generator> engine)
    : card_(std::move(card)),
      eos_tokens_(card_.defaults.eos_tokens),
      metrics_(card_.names.front(), engine->limits()),
      engine_(std::move(engine)) {
  if (card_.tokenizer) {
    if (card_.chat_template)
      chat_format_ = std::make_unique<ChatFormat>(*card_.chat_template, *card_.tokenizer, card_.chat);
    constraints_ = std::make_unique<ConstraintCompiler>(*card_.tokenizer, limits().vocab_size);
    if (const auto eos = card_.tokenizer->eos_token()) eos_tokens_.push_back(*eos);
  }
  // A model cut down for testing may keep an id that it can never give.
  std::erase_if(eos_tokens_, [&](TokenId token) { return token < 0 || token >= limits().vocab_size; });
}

ServedModel::~ServedModel() = default;

const Tokenizer& ServedModel::tokenizer_for(const std::string& field) const {
  if (!card_.tokenizer) {
    refuse(field,
           "`{}` needs the tokenizer, but the server runs with --skip-tokenizer-init. Send token ids to "
           "/v1/completions",
           field);
  }
  return *card_.tokenizer;
}

const ChatFormat& ServedModel::chat_format_for(const std::string& field) const {
  tokenizer_for(field);
  if (!chat_format_) refuse(field, "This model has no chat template. Send a `prompt` to /v1/completions");
  return *chat_format_;
}

ReplyOptions ServedModel::default_options() const {
  ReplyOptions options;
  SamplingParams& sampling = options.sampling;
  const GenerationDefaults& defaults = card_.defaults;
  sampling.temperature = defaults.temperature.value_or(sampling.temperature);
  sampling.top_p = defaults.top_p.value_or(sampling.top_p);
  sampling.top_k = defaults.top_k.value_or(sampling.top_k);
  sampling.min_p = defaults.min_p.value_or(sampling.min_p);
  sampling.repetition_penalty = defaults.repetition_penalty.value_or(sampling.repetition_penalty);
  return options;
}

std::vector<TokenId> ServedModel::prepare_chat(Conversation conversation, ReplyOptions& options,
                                               bool add_special_tokens) const {
  const ChatFormat& format = chat_format_for("messages");
  check_answerable(conversation);
  options.rules = conversation.rules;
  ChatPrompt prompt = format.render(std::move(conversation));
  options.syntax = std::move(prompt.syntax);
  options.text.keep_tags = format.has_special_tags();
  if (!options.syntax.tools->empty() && options.rules.tool_choice != ToolChoice::kNone && !format.understands_calls()) {
    refuse("tools",
           "The syntax of this model's tool calls is not known. Start the server with --tool-call-parser, whose value "
           "`none` leaves them in the content");
  }
  return tokenizer_for("messages").encode(prompt.text, add_special_tokens);
}

int ServedModel::reply_budget(size_t prompt_size, const ReplyOptions& options) const {
  if (prompt_size == 0) refuse("prompt", "The prompt is empty");
  const int64_t room = limits().max_model_len - static_cast<int64_t>(prompt_size);
  const int needed = options.max_tokens.value_or(std::max(options.sampling.min_tokens, 1));
  if (needed > room) {
    throw ContextOverflow(
        fmt::format(
            "This model's maximum context length is {} tokens, but the request needs {}: {} for the prompt and {} for "
            "the reply. Shorten the prompt{}",
            limits().max_model_len, prompt_size + needed, prompt_size, needed,
            room > 0 ? " or ask for fewer tokens" : ""),
        room > 0 ? "max_tokens" : "prompt", prompt_size + needed, limits().max_model_len);
  }
  const int budget = options.max_tokens.value_or(static_cast<int>(std::min<int64_t>(options.default_max_tokens, room)));
  if (options.sampling.min_tokens > budget) {
    refuse("min_tokens", "`min_tokens` is {}, above `max_tokens`, which is {}", options.sampling.min_tokens, budget);
  }
  return budget;
}

std::vector<TokenId> ServedModel::stop_tokens(const ReplyOptions& options) const {
  std::vector<TokenId> tokens = options.sampling.stop_tokens;
  if (!options.ignore_eos) tokens.insert(tokens.end(), eos_tokens_.begin(), eos_tokens_.end());
  std::ranges::sort(tokens);
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
  if (options.sampling.min_tokens > 0 && std::ssize(tokens) == limits().vocab_size) {
    refuse("min_tokens", "`min_tokens` cannot be met, as every token is a stop token");
  }
  return tokens;
}

ConstraintFactory ServedModel::compile_rules(const ReplyOptions& options,
                                             const std::vector<TokenId>& stop_tokens) const {
  if (needs_grammar(options.rules, options.syntax)) {
    tokenizer_for("response_format");
    if (options.ignore_eos) refuse("ignore_eos", "`ignore_eos` cannot go with a grammar, which ends the reply");
  }
  return constraints_ ? constraints_->compile(options.rules, options.syntax, stop_tokens) : nullptr;
}

std::shared_ptr<Reply> ServedModel::start(const std::vector<std::vector<TokenId>>& prompts, const ReplyOptions& options,
                                          ReplyListener listener) {
  SamplingParams sampling = options.sampling;
  sampling.stop_tokens = stop_tokens(options);
  std::vector<Request> requests;
  for (const auto& prompt : prompts) {
    const int budget = reply_budget(prompt.size(), options);
    const uint64_t seed = options.seed ? *options.seed : derive_seed(card_.seed, seeds_drawn_++);
    for (int choice = 0; choice < options.choices; ++choice) {
      sampling.seed = derive_seed(seed, choice);
      requests.push_back({prompt, sampling, budget});
    }
  }

  if (const ConstraintFactory constrain = compile_rules(options, sampling.stop_tokens)) {
    for (Request& request : requests) request.constraint = constrain();
  }

  Reply::Decoding decoding{.syntax = options.syntax,
                           .parallel_calls = options.rules.parallel_calls,
                           .eos_tokens = eos_tokens_,
                           .show_stop_token = options.text.include_stop_string};
  if (card_.tokenizer) {
    DetokenizerOptions text = options.text;
    text.min_tokens = sampling.min_tokens;
    decoding.detokenizer.emplace(*card_.tokenizer, std::move(text));
  }
  auto reply = std::make_shared<Reply>(*engine_, metrics_, std::move(decoding), std::move(listener));
  reply->submit(std::move(requests));
  return reply;
}

}  // namespace dunlin
