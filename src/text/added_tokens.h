#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/token.h"

namespace dunlin {

// A token that is cut out of the text before the rest is split into words.
struct AddedToken {
  std::string text;
  TokenId id = 0;
  bool special = false;      // skip_special_tokens leaves it out
  bool normalized = false;   // found in the normalised text, not the raw one
  bool single_word = false;  // not found next to a letter or digit
  bool lstrip = false;       // swallows the white space before it
  bool rstrip = false;       // and after it
};

// Finds added tokens in text: the leftmost, and of those the longest.
class AddedTokenFinder {
 public:
  struct Match {
    size_t begin, end;
    TokenId id;
  };

  void add(AddedToken token);

  // The first match at or after `from`, in valid UTF-8.
  std::optional<Match> find(std::string_view text, size_t from) const;

 private:
  struct Node {
    std::vector<std::pair<char, int32_t>> children;
    int32_t token = -1;
  };

  int32_t child(int32_t node, char byte) const;  // 0 if there is none
  const AddedToken* longest_prefix(std::string_view text) const;

  std::vector<AddedToken> tokens_;
  std::vector<Node> trie_{1};
  std::array<bool, 256> starts_token_{};
};

}  // namespace dunlin
