#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "text/tokenizer.h"

namespace dunlin {

struct DetokenizerOptions {
  std::vector<std::string> stop;
  bool include_stop_string = false;
  int min_tokens = 0;                       // a stop string that ends within this many tokens is ordinary text
  std::optional<bool> skip_special_tokens;  // unset: true, but for tags if `keep_tags` is set
  bool keep_tags = false;
};

// Turns one reply's tokens into pieces of valid UTF-8. It holds back only an unfinished character and what may become a
// stop string. Joined, the pieces are Tokenizer::decode of all the tokens, cut at the stop string that ends first.
class Detokenizer {
 public:
  // Throws an Error for an empty stop string.
  Detokenizer(Tokenizer tokenizer, DetokenizerOptions options);

  // The text that this token releases, often empty. Once stopped, always empty. `keep_special` overrules
  // skip_special_tokens.
  std::string push(TokenId token, bool keep_special = false);

  // What was held back. Call it when the reply ends.
  std::string finish();

  // The stop string that ended the text, if any.
  const std::optional<std::string>& stopped_by() const { return stopped_by_; }

 private:
  // One stop string, and how much of it the text ends with (Knuth-Morris-Pratt).
  struct StopMatch {
    std::string text;
    std::vector<uint32_t> fallback;
    uint32_t matched = 0;

    explicit StopMatch(std::string stop);
    uint32_t advance(uint32_t length, char next) const;
  };

  std::string release(std::string_view text);

  Tokenizer tokenizer_;
  std::vector<StopMatch> stops_;
  bool include_stop_string_;
  bool skip_special_tokens_;
  bool keep_tags_;
  int64_t min_tokens_;
  int64_t tokens_ = 0;
  std::string unfinished_;
  std::string held_;
  std::optional<std::string> stopped_by_;
};

}  // namespace dunlin
