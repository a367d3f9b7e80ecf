#pragma once

#include <deque>
#include <map>
#include <stdexcept>
#include <string>

#include "base/numbers.h"
#include "engine/executor.h"
#include "engine/fake_constraint.h"
#include "engine/request.h"

namespace dunlin {

constexpr int kFakeVocabulary = 40;
// A sequence that holds this token gets non-finite logits from there on.
constexpr TokenId kPoison = kFakeVocabulary;

inline uint64_t absorb_token(uint64_t state, TokenId token) { return random_bits(state, token); }
inline float fake_logprob(uint64_t state) { return static_cast<float>(state % 1000); }

// The first allowed token from the model's favourite on.
template <class Allows>
TokenId fake_next_token(uint64_t state, const Allows& allows) {
  auto token = static_cast<TokenId>(state % kFakeVocabulary);
  while (!allows(token)) token = (token + 1) % kFakeVocabulary;
  return token;
}

// A model whose cache holds a running hash of the tokens. It reads the previous position from the pages, so a page
// that is lost, stale or shared gives other tokens.
class FakeExecutor final : public Executor {
 public:
  FakeExecutor(const EngineLimits& limits, int depth)
      : limits_(limits), depth_(depth), slots_(limits.max_sequences), cache_(size_t{1} * limits.pages * kPageTokens) {}

  int depth() const override { return depth_; }

  // A letter for each call so far: Launch, Sample, sample with Masks, Collect. A space precedes each launch.
  const std::string& calls() const { return calls_; }

  void launch(const Step& step) override {
    calls_ += " L";
    if (!outputs_.empty()) throw std::logic_error("the step before was not sampled");
    for (const SlotStart& start : step.starts) slots_.at(start.slot) = {start.tokens, start.cached};
    for (const PageGrant& grant : step.grants) slots_.at(grant.slot).pages.push_back(grant.page);
    int rows = 0;
    for (const Segment& segment : step.segments) {
      if (segment.rows < 1 || segment.outputs > segment.rows) throw std::logic_error("a malformed segment");
      for (int left = segment.rows; left > 0; --left) run_row(slots_.at(segment.slot), left <= segment.outputs);
      rows += segment.rows;
    }
    if (rows > limits_.max_step_rows || std::ssize(outputs_) > limits_.max_step_outputs) {
      throw std::logic_error("a step is too large");
    }
  }

  void sample(std::span<const RowMask> masks) override {
    calls_ += masks.empty() ? 'S' : 'M';
    StepResult& result = results_.emplace_back();
    for (const Output& output : std::exchange(outputs_, {})) {
      const auto mask = std::ranges::find(masks, std::ssize(result), &RowMask::row);
      const auto allows = [&](TokenId token) { return mask == masks.end() || mask->allows(token); };
      std::vector<TokenId>& tokens = output.slot->tokens;
      if (output.next == std::ssize(tokens)) tokens.push_back(fake_next_token(output.state, allows));
      result.push_back({{tokens[output.next], fake_logprob(output.state)}, output.finite});
    }
  }

  StepResult collect() override {
    calls_ += 'C';
    StepResult result = std::move(results_.at(0));
    results_.pop_front();
    return result;
  }

 private:
  struct Slot {
    std::vector<TokenId> tokens;
    int cached = 0;
    std::vector<int> pages;
    bool poisoned = false;
  };

  struct Output {
    Slot* slot;
    int next;  // a position
    uint64_t state;
    bool finite;
  };

  uint64_t& cell(const Slot& slot, int position) {
    return cache_.at(slot.pages.at(position / kPageTokens) * kPageTokens + position % kPageTokens);
  }

  void run_row(Slot& slot, bool output) {
    const int position = slot.cached++;
    const uint64_t state = absorb_token(position == 0 ? 0 : cell(slot, position - 1), slot.tokens.at(position));
    cell(slot, position) = state;
    slot.poisoned |= slot.tokens[position] == kPoison;
    if (output) outputs_.push_back({&slot, slot.cached, state, !slot.poisoned});
  }

  EngineLimits limits_;
  int depth_;
  std::vector<Slot> slots_;
  std::vector<uint64_t> cache_;
  std::vector<Output> outputs_;  // of the step that awaits sampling
  std::deque<StepResult> results_;
  std::string calls_;
};

// All that a request receives.
struct Reply {
  std::vector<float> prompt_logprobs;
  std::vector<TokenId> tokens;
  std::optional<FinishReason> finish;

  void add(const Update& update) {
    if (finish) throw std::logic_error("an update after the last");
    for (const ScoredToken& scored : update.prompt_tokens) prompt_logprobs.push_back(scored.logprob);
    for (const ScoredToken& scored : update.tokens) tokens.push_back(scored.token);
    finish = update.finish;
  }

  bool operator==(const Reply&) const = default;
};

// What a request gets when it is alone. Its constraint must be a FakeConstraint that is not yet used, and stays so.
inline Reply fake_reply(const Request& request) {
  if (std::ranges::count(request.prompt, kPoison) > 0) return {.finish = FinishReason::kError};
  Reply reply{.finish = FinishReason::kLength};
  uint64_t state = 0;
  for (size_t i = 0; i < request.prompt.size(); ++i) {
    if (i > 0 && request.sampling.prompt_logprobs != kNoLogprobs) reply.prompt_logprobs.push_back(fake_logprob(state));
    state = absorb_token(state, request.prompt[i]);
  }
  std::optional<FakeConstraint> constraint;
  if (request.constraint) constraint = dynamic_cast<const FakeConstraint&>(*request.constraint);
  while (std::ssize(reply.tokens) < request.max_tokens && reply.finish != FinishReason::kStop) {
    if (constraint && constraint->fails_next()) {
      if (reply.tokens.empty()) reply.prompt_logprobs.clear();  // they come with the first token
      reply.finish = FinishReason::kError;
      break;
    }
    const TokenId token = fake_next_token(state, [&](TokenId next) { return !constraint || constraint->allows(next); });
    reply.tokens.push_back(token);
    if (constraint) constraint->advance(token);
    if (std::ranges::count(request.sampling.stop_tokens, token) > 0) reply.finish = FinishReason::kStop;
    state = absorb_token(state, token);
  }
  return reply;
}

}  // namespace dunlin
