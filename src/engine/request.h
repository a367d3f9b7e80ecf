#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/sampling.h"
#include "base/token_constraint.h"

namespace dunlin {

using RequestId = uint64_t;

struct Request {
  std::vector<TokenId> prompt;
  SamplingParams sampling;
  int max_tokens = 1;                           // 0 only scores the prompt
  std::shared_ptr<TokenConstraint> constraint;  // of this request alone, or null
};

enum class FinishReason { kStop, kLength, kError };

// What one step added to a request.
struct Update {
  // With sampling.prompt_logprobs, the first update scores all of the prompt but its first token.
  std::vector<ScoredToken> prompt_tokens;
  std::vector<ScoredToken> tokens;  // a stop token is included, last
  std::optional<FinishReason> finish;
  std::string error;  // with FinishReason::kError
};

// Called on the engine's thread, so it must only hand the update on.
using UpdateSink = std::function<void(Update)>;

struct EngineLimits {
  int vocab_size = 0;
  int max_model_len = 0;  // prompt and reply together
  int max_sequences = 0;
  int max_step_rows = 0;
  int max_step_outputs = 0;  // rows of a step that get logits
  int pages = 0;
};

struct EngineStats {
  int running = 0;
  int waiting = 0;
  int pages_used = 0;
  uint64_t preemptions = 0;
};

// What the front ends need of an engine. Every method is safe from any thread.
class Generator {
 public:
  virtual ~Generator() = default;

  virtual const EngineLimits& limits() const = 0;

  // Throws an Error for an empty prompt, a token outside the vocabulary, more tokens than max_model_len, or
  // sampling beyond the limits in sampling.h.
  virtual RequestId submit(Request request, UpdateSink sink) = 0;

  // Frees the request and its sink after the current step, whose update may still arrive. An ended id is ignored.
  virtual void cancel(RequestId id) = 0;

  virtual EngineStats stats() const = 0;

  // False once a step has failed as a whole. Every request then ends with an error.
  virtual bool healthy() const = 0;
};

}  // namespace dunlin
