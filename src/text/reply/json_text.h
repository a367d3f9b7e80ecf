#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// JSON as text. Values pass through as the model spelled them, so integers keep every digit.
namespace dunlin::reply {

// Follows the structure of one JSON value byte by byte, to see early that a text is none. It does not check escapes or
// the form of numbers: is_json() has the last word.
class JsonScanner {
 public:
  explicit JsonScanner(size_t max_depth) : max_depth_(max_depth) {}

  // False from the first byte that cannot continue a value.
  bool push(char byte);

  bool failed() const { return state_ == State::kFailed; }
  bool in_string() const { return state_ == State::kString || state_ == State::kEscape; }
  bool after_value() const { return state_ == State::kAfterValue; }
  size_t depth() const { return closers_.size(); }

 private:
  enum class State : uint8_t {
    kValue,
    kFirstItem,
    kKey,
    kFirstKey,
    kColon,
    kString,
    kEscape,
    kLiteral,
    kNumber,
    kAfterValue,
    kFailed
  };

  State next(char byte);
  State start_value(char byte);
  State end_value(char byte);

  size_t max_depth_;
  State state_ = State::kValue;
  bool in_key_ = false;
  std::string_view literal_;  // what is left of it
  std::string closers_;
};

// Whether `text` is one JSON value, nested at most `max_depth` deep, whose numbers a double can hold.
bool is_json(std::string_view text, size_t max_depth);

// The value of a JSON string, or nothing if `text` is anything else.
std::optional<std::string> json_string_value(std::string_view text);

// Valid UTF-8 as it stands between the quotes of a JSON string.
std::string json_escaped(std::string_view text);

}  // namespace dunlin::reply
