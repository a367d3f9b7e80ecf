#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "engine/request.h"
#include "server/chat_format.h"
#include "server/metrics.h"
#include "server/reply.h"
#include "text/chat_template.h"
#include "text/constraint_compiler.h"
#include "text/detokenizer.h"
#include "text/tokenizer.h"

namespace dunlin {

// All of a model but its weights.
struct ModelCard {
  std::vector<std::string> names;  // answers carry the first
  GenerationDefaults defaults;
  uint64_t seed = 0;  // of requests that bring none
  std::optional<Tokenizer> tokenizer;
  std::optional<ChatTemplate> chat_template;
  ChatSettings chat;
};

struct ReplyOptions {
  SamplingParams sampling;  // but for its seed, and the model's own stop tokens
  std::optional<uint64_t> seed;
  int choices = 1;                     // for each prompt
  std::optional<int> max_tokens;       // refused if it does not fit the context
  int default_max_tokens = INT32_MAX;  // cut to fit
  bool ignore_eos = false;
  DetokenizerOptions text;
  ReplySyntax syntax;
  ReplyRules rules;
};

// A running model, as every front end uses it. Every method is safe from any thread.
class ServedModel {
 public:
  ServedModel(ModelCard card, std::unique_ptr<Generator> engine);
  ~ServedModel();

  const std::vector<std::string>& names() const { return card_.names; }
  const EngineLimits& limits() const { return engine_->limits(); }
  bool healthy() const { return engine_->healthy(); }
  std::string metrics() { return metrics_.exposition(engine_->stats()); }
  const std::optional<Tokenizer>& tokenizer() const { return card_.tokenizer; }
  bool can_chat() const { return chat_format_ != nullptr; }

  // These throw an ApiError, which blames `field`, where the model has none.
  const Tokenizer& tokenizer_for(const std::string& field) const;
  const ChatFormat& chat_format_for(const std::string& field) const;

  // With the sampling that the model's makers suggest.
  ReplyOptions default_options() const;

  // The prompt. Sets the syntax and rules in `options`. Throws an Error for a conversation that cannot be answered.
  std::vector<TokenId> prepare_chat(Conversation conversation, ReplyOptions& options,
                                    bool add_special_tokens = false) const;

  // Throws an Error, and starts nothing, if a prompt is empty or a rule is wrong, and a ContextOverflow if a prompt
  // does not fit. It can take seconds where the options need a grammar.
  std::shared_ptr<Reply> start(const std::vector<std::vector<TokenId>>& prompts, const ReplyOptions& options,
                               ReplyListener listener);

 private:
  int reply_budget(size_t prompt_size, const ReplyOptions& options) const;
  std::vector<TokenId> stop_tokens(const ReplyOptions& options) const;
  ConstraintFactory compile_rules(const ReplyOptions& options, const std::vector<TokenId>& stop_tokens) const;

  ModelCard card_;
  std::unique_ptr<const ChatFormat> chat_format_;
  std::unique_ptr<const ConstraintCompiler> constraints_;
  std::vector<TokenId> eos_tokens_;
  std::atomic<uint64_t> seeds_drawn_ = 0;
  Metrics metrics_;
  std::unique_ptr<Generator> engine_;  // last, so that it stops first
};

}  // namespace dunlin
