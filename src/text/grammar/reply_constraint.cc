#include "text/grammar/reply_constraint.h"

#include <algorithm>
#include <string>
#include <utility>

#include "base/error.h"
#include "text/grammar/open_tags.h"
#include "text/grammar/token_mask.h"
#include "text/reply/block_reader.h"

namespace dunlin::grammar {
namespace {

// More than any marker has.
constexpr size_t kTailBytes = 32;

class ReplyConstraint final : public TokenConstraint {
 public:
  explicit ReplyConstraint(std::shared_ptr<const ReplyPlan> plan)
      : plan_(std::move(plan)),
        vocabulary_(*plan_->vocabulary),
        think_(think_tags(plan_->syntax.reasoning)),
        marker_(call_marker(plan_->syntax.calls)),
        marker_token_(plan_->calls ? vocabulary_.exactly(marker_) : std::nullopt) {
    start_answer();
    if (plan_->syntax.reasoning == Markup::kNone) return;
    if (plan_->syntax.start == ReplyStart::kReasoning) {
      phase_ = Phase::kReasoning;
    } else if (plan_->syntax.start == ReplyStart::kOpen || !plan_->fixes_answer()) {
      phase_ = Phase::kOpening;
    }
  }

  bool restrict_next(std::span<uint32_t> allowed) override {
    const TokenMask mask(allowed);
    if (must_close_reasoning()) {
      mask.allow_none();
      mask.set(vocabulary_.first_token_of(think_.close.substr(forced_bytes_)), true);
    } else if (phase_ == Phase::kCalls) {
      restrict_calls(mask);
    } else if (phase_ != Phase::kReasoning && plan_->fixes_answer()) {
      restrict_answer(mask);
    } else if (plan_->fixes_answer() || plan_->calls || plan_->bans_calls) {
      restrict_prose(mask);
    } else {
      return false;
    }
    if (!mask.allows_any()) fail("The grammar allows no token here, other than a stop token that would cut it short.");
    return true;
  }

  void accept(TokenId token) override {
    if (!must_close_reasoning() && std::ranges::find(plan_->stop_tokens, token) != plan_->stop_tokens.end()) return;
    if (token == std::exchange(padding_, std::nullopt)) return;
    if (token == marker_token_ && phase_ != Phase::kCalls &&
        (phase_ == Phase::kReasoning || !plan_->content || tail_.empty())) {
      phase_ = Phase::kCalls;
      matcher_.emplace(plan_->calls);
    }
    const Tokenizer& tokenizer = vocabulary_.tokenizer();
    const std::string_view text =
        phase_ != Phase::kCalls && tokenizer.is_special(token) ? "" : tokenizer.token_bytes(token);
    tail_.erase(0, tail_.size() - std::min(tail_.size(), kTailBytes));
    tail_ += text;
    switch (phase_) {
      case Phase::kOpening:
        return accept_opening(token);
      case Phase::kReasoning:
        return accept_reasoning(text);
      case Phase::kAnswer:
        if (plan_->fixes_answer()) require(matcher_ && matcher_->accept(token));
        return;
      case Phase::kCalls:
        require(matcher_->accept(token));
        if (plan_->syntax.calls != Markup::kMiniMaxM3) return;
        return token == marker_token_ ? tags_.push_marker() : tags_.push_text(text);
    }
  }

 private:
  // While opening, the text may be the start of a think tag or of the answer.
  enum class Phase : uint8_t { kOpening, kReasoning, kAnswer, kCalls };

  static void require(bool accepted) {
    if (!accepted) fail("The model gave a token that the grammar does not allow.");
  }

  bool must_close_reasoning() const { return phase_ == Phase::kReasoning && !after_marker_ && has_spent_budget(); }

  bool has_spent_budget() const { return plan_->thinking_budget && reasoning_tokens_ >= *plan_->thinking_budget; }

  void start_answer() {
    phase_ = Phase::kAnswer;
    tail_.clear();
    if (plan_->content) matcher_.emplace(plan_->content);
  }

  void close_reasoning() {
    start_answer();
    // Qwen3 writes a blank line here, which the parser drops.
    if (plan_->syntax.reasoning == Markup::kQwen3) padding_ = vocabulary_.first_token_of("\n\n");
  }

  void accept_opening(TokenId token) {
    if (matcher_ && !matcher_->accept(token)) matcher_.reset();
    if (tail_.starts_with(think_.open)) {
      phase_ = Phase::kReasoning;
    } else if (tail_.starts_with(think_.close)) {
      close_reasoning();
    } else if (!think_.open.starts_with(tail_) && !think_.close.starts_with(tail_)) {
      phase_ = Phase::kAnswer;
      if (plan_->fixes_answer()) require(matcher_.has_value());
    }
  }

  void accept_reasoning(std::string_view text) {
    if (must_close_reasoning()) forced_bytes_ += text.size();
    if (tail_.find(think_.close) != std::string::npos) {
      close_reasoning();
    } else if (opens_free_call(text)) {
      start_answer();
    }
    ++reasoning_tokens_;
  }

  // A forced tag would spoil a call, so the budget waits until it is clear whether a marker is merely quoted.
  bool opens_free_call(std::string_view text) {
    if (marker_.empty()) return false;
    const size_t at = tail_.rfind(marker_);
    if (at != std::string::npos && at + marker_.size() + text.size() > tail_.size() && !has_spent_budget()) {
      after_marker_ = tail_.substr(at + marker_.size());
    } else if (after_marker_) {
      *after_marker_ += text;
    } else {
      return false;
    }
    const auto reader = plan_->syntax.calls == Markup::kQwen3 ? reply::make_qwen3_reader() : reply::make_m3_reader({});
    const auto opening = reader->opening(*after_marker_, /*in_reasoning=*/true);
    if (opening != reply::BlockReader::Opening::kUndecided) after_marker_.reset();
    return opening == reply::BlockReader::Opening::kBlock;
  }

  // Bans each token that would complete `marker`, however much of it has been spelled, and add at least `excess` bytes.
  void ban(std::string_view marker, TokenMask mask, size_t excess = 0) const {
    for (size_t spelled = 0; spelled < marker.size(); ++spelled) {
      if (!tail_.ends_with(marker.substr(0, spelled))) continue;
      const std::string_view rest = marker.substr(spelled);
      for (const TokenId token : vocabulary_.starting_with(rest)) {
        if (vocabulary_.tokenizer().token_bytes(token).size() >= rest.size() + excess) mask.set(token, false);
      }
    }
  }

  void follow_grammar(TokenMask mask) {
    matcher_ ? matcher_->fill(mask.words()) : mask.allow_none();
    mask.set(plan_->stop_tokens, matcher_ && matcher_->is_complete());
  }

  // Reasoning, or free content.
  void restrict_prose(TokenMask mask) const {
    mask.allow_all(vocabulary_.size());
    ban(marker_, mask);
    if (marker_token_) mask.set(*marker_token_, true);
    if (!plan_->fixes_answer()) return;
    mask.set(plan_->stop_tokens, false);
    ban(think_.close, mask, 1);  // the rest of such a token would escape the grammar
  }

  void restrict_answer(TokenMask mask) {
    follow_grammar(mask);
    if (!plan_->content_has_markup) {
      // The parser would take these out of the content.
      for (const std::string_view marker : {marker_, think_.open, think_.close}) ban(marker, mask);
      if (!mask.allows_any()) follow_grammar(mask);  // the grammar insists
    }
    if (plan_->bans_calls) ban(marker_, mask);
    if (marker_token_ && tail_.empty()) mask.set(*marker_token_, true);
    if (padding_) mask.set(*padding_, true);
    if (phase_ != Phase::kOpening) return;
    for (const std::string_view tag : {think_.open, think_.close}) {
      if (tag.starts_with(tail_)) mask.set(vocabulary_.first_token_of(tag.substr(tail_.size())), true);
    }
  }

  void restrict_calls(TokenMask mask) {
    follow_grammar(mask);
    if (plan_->syntax.calls != Markup::kMiniMaxM3) return;
    const bool marker_may_come = mask.allows(*marker_token_);
    ban(marker_, mask);
    mask.set(*marker_token_, marker_may_come);
    tags_.restrict(vocabulary_, mask);
  }

  const std::shared_ptr<const ReplyPlan> plan_;
  const Vocabulary& vocabulary_;
  const ThinkTags think_;
  const std::string_view marker_;
  const std::optional<TokenId> marker_token_;  // if calls have a grammar

  Phase phase_ = Phase::kAnswer;
  std::string tail_;  // the end of the text so far, empty at the start of the answer
  int reasoning_tokens_ = 0;
  size_t forced_bytes_ = 0;                  // of the closing tag
  std::optional<std::string> after_marker_;  // in the reasoning, while that may yet open a call
  std::optional<TokenId> padding_;
  std::optional<Matcher> matcher_;
  OpenTags tags_;
};

}  // namespace

std::unique_ptr<TokenConstraint> make_reply_constraint(std::shared_ptr<const ReplyPlan> plan) {
  return std::make_unique<ReplyConstraint>(std::move(plan));
}

}  // namespace dunlin::grammar
