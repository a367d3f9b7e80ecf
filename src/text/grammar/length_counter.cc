#include "text/grammar/length_counter.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "text/grammar/vocabulary.h"

namespace dunlin::grammar {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

char closer_of(Quoting quoting) { return quoting == Quoting::kJson ? '"' : kCallSign; }

// The place after the first byte of `text` that may open a string.
size_t find_opening(std::string_view text, Quoting quoting) {
  const size_t at = quoting == Quoting::kWhole ? kNowhere : text.find(quoting == Quoting::kJson ? '"' : '>');
  return at == kNowhere ? at : at + 1;
}

}  // namespace

bool CharCounter::read(std::string_view& text) {
  constexpr int kCodeSize = 6;  // \uXXXX
  while (!text.empty()) {
    const char byte = text[0];
    text.remove_prefix(1);
    if (in_escape()) {
      ++escape_read_;
      if (escape_read_ == 2 && byte == 'u') escape_size_ = kCodeSize;
      if (escape_read_ == 3) surrogate_ = byte == 'd' || byte == 'D';
      if (escape_read_ == 4 && surrogate_ && byte >= '8') escape_size_ = 2 * kCodeSize;
    } else if (quoting_ != Quoting::kWhole && byte == closer_of(quoting_)) {
      return true;
    } else {
      count_ += (byte & 0xC0) != 0x80;
      escape_read_ = 1;
      escape_size_ = quoting_ == Quoting::kJson && byte == '\\' ? 2 : 1;
    }
  }
  return false;
}

TokenLengths::TokenLengths(std::span<const std::string> token_texts, Quoting quoting) : texts(token_texts) {
  const size_t words = (texts.size() + 31) / 32;
  at_most[0].resize(words);
  for (TokenId token = 0; token < std::ssize(texts); ++token) {
    std::string_view text = texts[token];
    CharCounter chars(quoting);
    if (chars.read(text)) closers.emplace_back(token, chars.count());
    TokenMask(at_most.try_emplace(chars.count(), words).first->second).set(token, true);

    Opener opener{token, 0, Count::kUnbounded};
    text = texts[token];
    for (size_t at = 0; (at = find_opening(text, quoting)) != kNowhere;) {
      text.remove_prefix(at);
      std::string_view rest = text;
      CharCounter inside(quoting);
      if (inside.read(rest) && inside.count() > 0) opener.least_closed = std::min(opener.least_closed, inside.count());
      opener.most_chars = std::max(opener.most_chars, inside.count());
    }
    if (opener.most_chars > 0) openers.push_back(opener);
  }
  for (auto fewer = at_most.begin(), more = std::next(fewer); more != at_most.end(); fewer = more++) {
    std::ranges::transform(more->second, fewer->second, more->second.begin(), std::bit_or());
  }
}

LengthPlan::LengthPlan(LengthLimits grammar_limits, std::shared_ptr<const TokenLengths> token_lengths)
    : limits(std::move(grammar_limits)), tokens(std::move(token_lengths)) {
  Count tightest;
  for (const Count limit : limits.all) tightest = tightest & limit;
  for (const auto& [token, most_chars, least_closed] : tokens->openers) {
    if (most_chars > tightest.max || least_closed < tightest.min) risky_openers.push_back(token);
  }
}

LengthCounter::LengthCounter(const LengthPlan& plan, MayCome may_come)
    : plan_(plan), tokens_(*plan.tokens), quoting_(plan.limits.quoting), may_come_(std::move(may_come)) {
  if (quoting_ == Quoting::kWhole) string_ = {CharCounter(quoting_), plan.limits.all.at(0)};
}

bool LengthCounter::restrict(TokenMask mask) {
  if (string_) restrict_string(string_.value(), mask);
  for (const TokenId token : plan_.risky_openers) {
    if (mask.allows(token) && !step(token).fits) mask.set(token, false);
  }
  if (!string_ || quoting_ == Quoting::kWhole || mask.allows_any() || allow_an_ending(mask)) return true;
  if (!string_->has_one_limit) return true;
  // A limited string could have gone on or ended. So the text has become another branch of a union.
  string_->limit = {};
  return false;
}

void LengthCounter::restrict_string(const OpenString& string, TokenMask mask) const {
  const int64_t room = std::max<int64_t>(string.limit.max - string.chars.count(), 0);
  const int64_t missing = string.limit.min - string.chars.count();
  const std::span<uint32_t> words = mask.words();
  if (string.chars.in_escape()) {  // which the tables do not cover, but few tokens are allowed
    for (size_t word = 0; word < words.size(); ++word) {
      for (uint32_t bits = words[word]; bits != 0; bits &= bits - 1) {
        const auto token = static_cast<TokenId>(word * 32 + std::countr_zero(bits));
        OpenString after = string;
        std::string_view text = tokens_.texts[token];
        if (missing > 0 || std::ssize(text) > room) mask.set(token, after.read(text).fits);
      }
    }
    return;
  }
  if (const auto longer = tokens_.at_most.upper_bound(room); longer != tokens_.at_most.end()) {
    std::ranges::transform(words, std::prev(longer)->second, words.begin(), std::bit_and());
  }
  if (missing <= 0) return;
  for (const auto& [token, count] : tokens_.closers) {
    if (string.is_too_short(string.chars.count() + count)) mask.set(token, false);
  }
}

// A format's limit leaves room for this.
bool LengthCounter::allow_an_ending(TokenMask mask) const {
  for (const std::string_view ending : kFormatEndings) {
    if (!may_come_(std::string(ending) + closer_of(quoting_))) continue;
    const auto token = std::ranges::find(tokens_.texts, ending.substr(0, 1));
    if (token == tokens_.texts.end()) return false;
    mask.set(static_cast<TokenId>(token - tokens_.texts.begin()), true);
    return true;
  }
  return false;
}

LengthCounter::OpenString::Outcome LengthCounter::OpenString::read(std::string_view& text) {
  const int64_t before = chars.count();
  const bool closed = chars.read(text);
  return {closed, chars.count() <= std::max(limit.max, before) && !(closed && is_too_short(chars.count()))};
}

LengthCounter::Step LengthCounter::step(TokenId token) const {
  Step step{.string = string_};
  std::string head;
  for (std::string_view rest = tokens_.texts[token]; !rest.empty();) {
    const std::string_view text = rest;
    if (step.string) {
      const auto [closed, fits] = step.string->read(rest);
      head += text.substr(0, text.size() - rest.size());
      step.fits = step.fits && fits;
      if (closed) step.string.reset();
    } else {
      const size_t at = find_opening(rest, quoting_);
      if (at == kNowhere) break;
      head += text.substr(0, at);
      rest.remove_prefix(at);
      open_string(head, rest, step);
    }
  }
  return step;
}

// Several branches of a union may start a string here. It keeps to all their limits, or else to the first branch.
void LengthCounter::open_string(std::string& head, std::string_view rest, Step& step) const {
  // A structural tag's free text takes anything.
  if (!may_come_(head + kLengthSign) || may_come_(head + kLengthSign + '?')) return;
  std::optional<Count> first;
  OpenString string{CharCounter(quoting_), {}};
  for (const Count limit : plan_.limits.all) {
    if (!may_come_(head + length_sign(limit) + std::string(rest))) continue;
    string.limit = string.limit & limit;
    string.has_one_limit = !first;
    first = first.value_or(limit);
  }
  if (!first) return;
  if (!string.limit.possible()) {
    string = {CharCounter(quoting_), *first};
    head += length_sign(*first);
    step.signed_text = head + std::string(rest);
  }
  step.string = string;
}

bool LengthCounter::may_end() const {
  return quoting_ != Quoting::kWhole || !string_ || string_->chars.count() >= string_->limit.min;
}

}  // namespace dunlin::grammar
