#include "text/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <cctype>
#include <cstdint>
#include <span>
#include <string>

#include "base/error.h"

namespace dunlin {
namespace {

PCRE2_SPTR units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string describe(int error) {
  PCRE2_UCHAR message[256];
  pcre2_get_error_message(error, message, sizeof message);
  return reinterpret_cast<const char*>(message);
}

[[noreturn]] void refuse(std::string_view syntax) { fail("`{}` in a regular expression is not supported", syntax); }

// Translates the escape that starts `rest`, and returns its length.
size_t translate_escape(std::string_view rest, std::string& out) {
  std::string_view escape = rest.substr(0, 2);
  const char kind = escape.back();
  if (kind == 's' || kind == 'S') {
    // PCRE2's \s also takes U+180E.
    out += kind == 's' ? "\\p{White_Space}" : "\\P{White_Space}";
    return escape.size();
  }
  if (kind == 'p' || kind == 'P') {
    const size_t close = rest.find('}');
    // General categories only. For a script, PCRE2 also takes the characters that it shares with others.
    if (close > std::string_view("\\p{Lu").size()) refuse(rest.substr(0, close + 1));
    escape = rest.substr(0, close + 1);
  } else if (std::isalnum(static_cast<uint8_t>(kind)) && std::string_view("dDfnrt").find(kind) == std::string::npos) {
    refuse(escape);
  }
  out += escape;
  return escape.size();
}

std::string translate(std::string_view pattern) {
  std::string out;
  bool in_class = false;
  while (!pattern.empty()) {
    if (pattern[0] == '\\') {
      pattern.remove_prefix(translate_escape(pattern, out));
      continue;
    }
    using List = std::span<const std::string_view>;
    static constexpr std::string_view kDifferInClass[] = {"[", "&&"};
    static constexpr std::string_view kDifferOutside[] = {"}+", "{,", "(?m", "(?i)"};
    for (const std::string_view syntax : in_class ? List(kDifferInClass) : List(kDifferOutside)) {
      if (pattern.starts_with(syntax)) refuse(syntax);
    }
    if (pattern[0] == '[' || pattern[0] == ']') in_class = pattern[0] == '[';
    out += pattern[0];
    pattern.remove_prefix(1);
  }
  return out;
}

}  // namespace

Regex Regex::from_oniguruma(std::string_view pattern) { return from_pcre("(*LF)" + translate(pattern)); }
Regex Regex::from_pcre(std::string_view pattern) { return {pattern, PCRE2_UCP | PCRE2_MULTILINE}; }
Regex Regex::literal(std::string_view text) { return {text, PCRE2_LITERAL}; }

Regex::Regex(std::string_view pattern, unsigned options)
    : limits_(pcre2_match_context_create(nullptr), pcre2_match_context_free) {
  int error = 0;
  size_t offset = 0;
  code_.reset(pcre2_compile(units(pattern), pattern.size(), options | PCRE2_UTF, &error, &offset, nullptr),
              pcre2_code_free);
  if (!code_) fail("a regular expression is wrong: {}", describe(error));
  uint32_t matches_empty = 0;
  pcre2_pattern_info(code_.get(), PCRE2_INFO_MATCHEMPTY, &matches_empty);
  if (matches_empty) fail("a regular expression that can match no text is not supported");
  error = pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
  if (error) fail("PCRE2 cannot compile to machine code ({}); use a build of it with JIT support", describe(error));
  // The default limit would end a search that backs out of a run of ten million spaces.
  pcre2_set_match_limit(limits_.get(), UINT32_MAX);
}

Regex::Searcher::Searcher(const Regex& regex)
    : regex_(&regex),
      data_(pcre2_match_data_create(1, nullptr), pcre2_match_data_free),
      offsets_(pcre2_get_ovector_pointer(data_.get())) {}

std::optional<Regex::Match> Regex::Searcher::find(std::string_view text, size_t from) {
  const int result =
      pcre2_jit_match(regex_->code_.get(), units(text), text.size(), from, 0, data_.get(), regex_->limits_.get());
  if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (result < 0) fail("the tokenizer's regular expression cannot split this text: {}", describe(result));
  return Match{offsets_[0], offsets_[1]};
}

}  // namespace dunlin
