#include "text/added_tokens.h"

#include "text/regex.h"
#include "text/utf8.h"

namespace dunlin {
namespace {

bool touches_word(std::string_view text, size_t begin, size_t end) {
  static const Regex word = Regex::from_pcre(R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}])");
  size_t before = begin, after = end;
  if (begin > 0) previous_char(text, before);
  if (end < text.size()) next_char(text, after);
  Regex::Searcher searcher(word);
  return searcher.find(text.substr(0, begin), before) || searcher.find(text.substr(0, after), end);
}

}  // namespace

int32_t AddedTokenFinder::child(int32_t node, char byte) const {
  for (const auto& [label, next] : trie_[node].children) {
    if (label == byte) return next;
  }
  return 0;
}

void AddedTokenFinder::add(AddedToken token) {
  int32_t node = 0;
  for (const char byte : token.text) {
    if (!child(node, byte)) {
      trie_[node].children.emplace_back(byte, trie_.size());
      trie_.emplace_back();
    }
    node = child(node, byte);
  }
  trie_[node].token = static_cast<int32_t>(tokens_.size());
  starts_token_[static_cast<uint8_t>(token.text[0])] = true;
  tokens_.push_back(std::move(token));
}

const AddedToken* AddedTokenFinder::longest_prefix(std::string_view text) const {
  const AddedToken* longest = nullptr;
  int32_t node = 0;
  for (const char byte : text) {
    node = child(node, byte);
    if (!node) break;
    if (trie_[node].token >= 0) longest = &tokens_[trie_[node].token];
  }
  return longest;
}

std::optional<AddedTokenFinder::Match> AddedTokenFinder::find(std::string_view text, size_t from) const {
  if (tokens_.empty()) return std::nullopt;
  for (size_t begin = from; begin < text.size(); ++begin) {
    if (!starts_token_[static_cast<uint8_t>(text[begin])]) continue;
    const AddedToken* token = longest_prefix(text.substr(begin));
    if (!token) continue;
    size_t end = begin + token->text.size();
    if (token->single_word && touches_word(text, begin, end)) {
      begin = end - 1;
      continue;
    }
    if (token->lstrip) begin = from + strip_right(text.substr(from, begin - from), is_white_space).size();
    if (token->rstrip) end = text.size() - strip_left(text.substr(end), is_white_space).size();
    return Match{begin, end, token->id};
  }
  return std::nullopt;
}

}  // namespace dunlin
