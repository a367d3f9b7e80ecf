#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace dunlin::jinja {

struct Token {
  // kOutput is `{{` and kTag is `{%`; kClose ends either.
  enum class Kind { kText, kOutput, kTag, kClose, kName, kString, kInteger, kFloat, kSymbol, kEnd };

  Kind kind;
  std::string text;  // a string's escapes are resolved
  int line;
};

template <class... Args>
[[noreturn]] void fail_at(int line, fmt::format_string<Args...> format, Args&&... args) {
  fail("line {}: {}", line, fmt::format(format, std::forward<Args>(args)...));
}

// Cuts a template into tokens, with trim_blocks and lstrip_blocks on. The last token is kEnd.
std::vector<Token> tokenize(std::string_view source);

}  // namespace dunlin::jinja
