#include "text/detokenizer.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "text/utf8.h"

namespace dunlin {

Detokenizer::StopMatch::StopMatch(std::string stop) : text(std::move(stop)), fallback(text.size() + 1) {
  if (text.empty()) fail("a stop string must not be empty");
  if (valid_utf8_prefix(text) < text.size()) fail("a stop string must be valid UTF-8");
  for (size_t length = 2; length <= text.size(); ++length) {
    fallback[length] = advance(fallback[length - 1], text[length - 1]);
  }
}

uint32_t Detokenizer::StopMatch::advance(uint32_t length, char next) const {
  while (length > 0 && text[length] != next) length = fallback[length];
  return length + (text[length] == next);
}

Detokenizer::Detokenizer(Tokenizer tokenizer, DetokenizerOptions options)
    : tokenizer_(std::move(tokenizer)),
      include_stop_string_(options.include_stop_string),
      skip_special_tokens_(options.skip_special_tokens.value_or(true)),
      keep_tags_(options.keep_tags && !options.skip_special_tokens.has_value()),
      min_tokens_(options.min_tokens) {
  // Of two that end together, the longer starts first.
  std::ranges::sort(options.stop, std::greater(), &std::string::size);
  for (std::string& stop : options.stop) stops_.emplace_back(std::move(stop));
}

std::string Detokenizer::push(TokenId token, bool keep_special) {
  ++tokens_;
  keep_special |= keep_tags_ && tokenizer_.is_tag(token);
  if (stopped_by_ || (skip_special_tokens_ && !keep_special && tokenizer_.is_special(token))) return {};
  unfinished_ += tokenizer_.token_bytes(token);
  const size_t finished = unfinished_.size() - unfinished_utf8_suffix(unfinished_);
  const std::string text = replace_invalid_utf8(std::string_view(unfinished_).substr(0, finished));
  unfinished_.erase(0, finished);
  return release(text);
}

std::string Detokenizer::finish() {
  if (stopped_by_) return {};
  const std::string text = release(replace_invalid_utf8(std::exchange(unfinished_, {})));
  return text + std::exchange(held_, {});
}

std::string Detokenizer::release(std::string_view text) {
  for (const char byte : text) {
    held_ += byte;
    for (StopMatch& stop : stops_) {
      stop.matched = stop.advance(stop.matched, byte);
      if (stop.matched < stop.text.size()) continue;
      if (tokens_ > min_tokens_) {
        stopped_by_ = stop.text;
        if (!include_stop_string_) held_.resize(held_.size() - stop.text.size());
        return std::exchange(held_, {});
      }
      stop.matched = stop.fallback[stop.matched];
    }
  }
  // A stop string that stays in the output need not be held back.
  size_t undecided = 0;
  if (!include_stop_string_) {
    for (const StopMatch& stop : stops_) undecided = std::max<size_t>(undecided, stop.matched);
  }
  std::string released = held_.substr(0, held_.size() - undecided);
  held_.erase(0, released.size());
  return released;
}

}  // namespace dunlin
