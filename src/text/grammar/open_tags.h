#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/token_mask.h"
#include "text/grammar/vocabulary.h"

namespace dunlin::grammar {

// Makes each closing tag of an M3 tool block repeat its opening tag. No grammar can, where a key is free.
class OpenTags {
 public:
  void push_marker() { tag_.emplace(); }

  void push_text(std::string_view text) {
    if (!tag_) return;
    const size_t end = text.find('>');
    *tag_ += text.substr(0, end);
    if (end == std::string_view::npos) return;
    if (tag_->starts_with("</")) {
      names_.pop_back();
    } else {
      names_.push_back(tag_->starts_with("<invoke name=") ? "invoke" : tag_->substr(1));
    }
    tag_.reset();
  }

  void restrict(const Vocabulary& vocabulary, TokenMask mask) const {
    if (!tag_ || names_.empty()) return;
    const std::string closing = "</" + names_.back() + '>';
    if (!closing.starts_with(*tag_)) return;
    const std::string_view rest = std::string_view(closing).substr(tag_->size());
    std::vector<TokenId> fitting;
    for (size_t length = 1; length < rest.size(); ++length) {
      const std::span<const TokenId> tokens = vocabulary.starting_with(rest.substr(0, length));
      if (tokens.empty()) break;
      if (vocabulary.tokenizer().token_bytes(tokens[0]).size() == length) fitting.push_back(tokens[0]);
    }
    for (const TokenId token : vocabulary.starting_with(rest)) fitting.push_back(token);
    std::erase_if(fitting, [&](TokenId token) { return !mask.allows(token); });

    if (tag_->size() >= 2) {
      mask.allow_none();
    } else {
      mask.set(vocabulary.starting_with(rest.substr(0, 2 - tag_->size())), false);
    }
    mask.set(fitting, true);
  }

 private:
  std::optional<std::string> tag_;  // the text since the last marker, until its `>`
  std::vector<std::string> names_;
};

}  // namespace dunlin::grammar
