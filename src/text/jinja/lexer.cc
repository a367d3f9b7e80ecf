#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "text/jinja/python_strings.h"
#include "text/utf8.h"

namespace dunlin::jinja {
namespace {

using Kind = Token::Kind;

constexpr size_t kNotFound = std::string_view::npos;

bool is_digit(char32_t c) { return c >= '0' && c <= '9'; }
bool is_name_char(char32_t c) { return is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

size_t find_opener(std::string_view text) {
  for (size_t i = text.find('{'); i != kNotFound && i + 1 < text.size(); i = text.find('{', i + 1)) {
    if (text[i + 1] == '{' || text[i + 1] == '%' || text[i + 1] == '#') return i;
  }
  return kNotFound;
}

// The length of `{% name` and the white space after it, if the text starts with that tag and it holds nothing else.
size_t bare_tag(std::string_view text, std::string_view name) {
  if (!text.starts_with("{%")) return 0;
  std::string_view rest = text.substr(2);
  if (rest.starts_with('-') || rest.starts_with('+')) rest.remove_prefix(1);
  rest = strip(rest, Sides::kLeft);
  if (!rest.starts_with(name)) return 0;
  rest = strip(rest.substr(name.size()), Sides::kLeft);
  return rest.starts_with("%}") || rest.starts_with("-%}") || rest.starts_with("+%}") ? text.size() - rest.size() : 0;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> run() {
    for (size_t opener = 0; (opener = find_opener(rest_)) != kNotFound;) {
      take_text_before_tag(opener);
      if (rest_.starts_with("{#")) {
        skip_comment();
      } else if (bare_tag(rest_, "raw")) {
        take_raw();
      } else {
        take_tag();
      }
    }
    if (!rest_.empty()) emit(Kind::kText, take(rest_.size()));
    emit(Kind::kEnd, "");
    return std::move(tokens_);
  }

 private:
  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  template <class Predicate>
  std::string_view take_while(Predicate holds) {
    return take(rest_.size() - strip_left(rest_, holds).size());
  }

  bool accept(std::string_view prefix) { return rest_.starts_with(prefix) && !take(prefix.size()).empty(); }
  char peek(size_t ahead = 0) const { return ahead < rest_.size() ? rest_[ahead] : '\0'; }
  void emit(Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }

  void take_text_before_tag(size_t size) {
    const size_t offset = source_.size() - rest_.size();
    std::string_view text = take(size);
    if (peek(2) == '-') {
      text = strip(text, Sides::kRight);
    } else if (peek(2) != '+' && peek(1) != '{') {
      const size_t line_start = text.rfind('\n') + 1;
      const bool starts_line = line_start > 0 || offset == 0 || source_[offset - 1] == '\n';
      if (starts_line && strip(text.substr(line_start)).empty()) text = text.substr(0, line_start);
    }
    if (!text.empty()) emit(Kind::kText, text);
  }

  // Takes the end of a tag, and the white space that goes with it.
  bool accept_close(std::string_view closer, bool trims_newline) {
    const bool has_sign = peek() == '-' || (peek() == '+' && trims_newline);
    if (!rest_.substr(has_sign).starts_with(closer)) return false;
    const char sign = take(has_sign + closer.size())[0];
    if (sign == '-') take_while(is_space);
    if (!has_sign && trims_newline) accept("\n");
    return true;
  }

  void take_opener() { take(peek(2) == '-' || peek(2) == '+' ? 3 : 2); }

  void skip_comment() {
    take_opener();
    const size_t end = rest_.find("#}");
    if (end == kNotFound) fail_at(line_, "a comment is not closed");
    take(end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+') ? end - 1 : end);
    accept_close("#}", true);
  }

  void take_raw() {
    take(bare_tag(rest_, "raw"));
    size_t end = kNotFound;
    if (accept_close("%}", false)) end = rest_.find("{%");
    while (end != kNotFound && !bare_tag(rest_.substr(end), "endraw")) end = rest_.find("{%", end + 1);
    if (end == kNotFound) fail_at(line_, "a raw block is not closed");
    take_text_before_tag(end);
    take(bare_tag(rest_, "endraw"));
    accept_close("%}", true);
  }

  void take_tag() {
    const int first_line = line_;
    const bool is_output = peek(1) == '{';
    emit(is_output ? Kind::kOutput : Kind::kTag, "");
    take_opener();
    int open_braces = 0;
    while (true) {
      take_while(is_space);
      if (rest_.empty()) fail_at(first_line, "a tag is not closed");
      const int line = line_;
      if (open_braces <= 0 && accept_close(is_output ? "}}" : "%}", !is_output)) {
        return tokens_.push_back({Kind::kClose, "", line});
      }
      open_braces += (peek() == '{') - (peek() == '}');
      take_token();
    }
  }

  void take_token() {
    if (is_digit(peek())) return take_number();
    if (is_name_char(peek())) return emit(Kind::kName, take_while(is_name_char));
    if (peek() == '"' || peek() == '\'') return take_string();
    for (const std::string_view symbol : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (accept(symbol)) return emit(Kind::kSymbol, symbol);
    }
    size_t size = 0;
    next_char(rest_, size);
    emit(Kind::kSymbol, take(size));
  }

  void take_number() {
    const auto digits = [&] {
      return replace(take_while([](char32_t c) { return is_digit(c) || c == '_'; }), "_", "", -1);
    };
    // In `rows.0.1` the numbers are subscripts.
    const bool is_subscript = tokens_.back().kind == Kind::kSymbol && tokens_.back().text == ".";
    std::string number = digits();
    const size_t whole_digits = number.size();
    if (!is_subscript && peek() == '.' && is_digit(peek(1))) {
      number += take(1);
      number += digits();
    }
    const size_t marker = peek(1) == '-' || peek(1) == '+' ? 2 : 1;
    if (!is_subscript && (peek() == 'e' || peek() == 'E') && is_digit(peek(marker))) {
      number += take(marker);
      number += digits();
    }
    emit(number.size() == whole_digits ? Kind::kInteger : Kind::kFloat, number);
  }

  void take_string() {
    const int first_line = line_;
    const std::string_view quote = take(1);
    std::string text;
    while (!accept(quote)) {
      if (rest_.empty()) fail_at(first_line, "a string is not closed");
      if (accept("\\")) {
        take_escape(text);
      } else {
        text += take(1);
      }
    }
    emit(Kind::kString, text);
  }

  void take_escape(std::string& text) {
    static constexpr std::string_view kLetters = "\\'\"abfnrtv", kMeanings = "\\'\"\a\b\f\n\r\t\v";
    const char letter = peek();
    if (const size_t i = kLetters.find(letter); i != kNotFound) {
      take(1);
      text += kMeanings[i];
    } else if (letter == 'x' || letter == 'u' || letter == 'U') {
      take(1);
      const size_t size = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
      if (take_code_point(text, size, 16) < size) fail_at(line_, "the escape \\{} needs {} hex digits", letter, size);
    } else if (letter == 'N') {
      fail_at(line_, "the escape \\N is not supported");
    } else if (!accept("\n") && take_code_point(text, 3, 8) == 0) {
      text += '\\';
    }
  }

  // Returns how many digits there were.
  size_t take_code_point(std::string& text, size_t max_digits, int base) {
    const std::string_view digits = rest_.substr(0, max_digits);
    uint32_t code = 0;
    const size_t size = take(std::from_chars(digits.begin(), digits.end(), code, base).ptr - digits.begin()).size();
    if (code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) fail_at(line_, "an escape is not a character");
    if (size > 0) append_char(text, code);
    return size;
  }

  std::string_view source_, rest_;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) {
  std::string text = replace(replace(source, "\r\n", "\n", -1), "\r", "\n", -1);
  if (const size_t valid = valid_utf8_prefix(text); valid < text.size()) {
    fail_at(1 + static_cast<int>(std::ranges::count(text.substr(0, valid), '\n')), "the text is not valid UTF-8");
  }
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text).run();
}

}  // namespace dunlin::jinja
