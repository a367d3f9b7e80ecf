#include "text/reply/m3_value.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <optional>

#include "text/reply/scan.h"

namespace dunlin::reply {
namespace {

// The type of a JSON value that starts with this byte.
Type type_from(char first) {
  switch (first) {
    case 'n':
      return Type::kNull;
    case 't':
    case 'f':
      return Type::kBoolean;
    case '"':
      return Type::kString;
    case '[':
      return Type::kArray;
    case '{':
      return Type::kObject;
    default:
      return Type::kNumber;
  }
}

// Whether text that is JSON of this type may be taken as such.
bool may_be_json(Type type, const Schema& schema) {
  if (!schema.has_types()) return true;
  if (type == Type::kNull) return schema.admits(type);
  if (type == Type::kNumber && schema.prefers_to_string(Type::kInteger)) return true;
  return type != Type::kString && schema.prefers_to_string(type);
}

// As in JSON Schema, 2.0 is an integer.
bool is_integer(std::string_view number) {
  double value = 0;
  std::from_chars(number.data(), number.data() + number.size(), value);
  return value == std::trunc(value);
}

// Whether `text`, which is JSON, is meant as that and not as a string.
bool is_meant_as_json(const std::string& text, const Schema& schema) {
  const std::string_view json = trim(text);
  const Type type = type_from(json[0]);
  if (type == Type::kNull || !schema.has_types()) return true;
  const std::array fitting = {type, type == Type::kNumber && is_integer(json) ? Type::kInteger : type};
  return schema.first_fit(fitting, text).value_or(Type::kString) != Type::kString;
}

// The template writes [], {}, "" and a null item all alike. Nothing means a string.
std::optional<std::string_view> blank_value(const std::string& text, const Schema& schema) {
  const std::optional<Type> type = schema.first_fit(std::array{Type::kArray, Type::kObject}, text);
  if (type == Type::kArray) return "[]";
  if (type == Type::kObject) return "{}";
  if (!type && schema.admits(Type::kNull)) return "null";
  return std::nullopt;
}

}  // namespace

void M3Value::push(std::string_view text, const Schema& schema, DeltaSink& sink) {
  text_ += text;
  if (state_ == State::kString) return sink.arguments(json_escaped(text));
  if (state_ == State::kBlank) {
    text = skip_blanks(text);
    if (text.empty()) return;
    if (!may_be_json(type_from(text[0]), schema)) return start_string(sink);
    state_ = State::kMaybeJson;
  }
  if (!std::ranges::all_of(text, [&](char byte) { return scanner_.push(byte); })) start_string(sink);
}

void M3Value::close(const Schema& schema, DeltaSink& sink) {
  if (state_ == State::kBlank) {
    if (const auto value = blank_value(text_, schema)) return sink.arguments(*value);
  } else if (state_ == State::kMaybeJson && is_json(text_, max_depth_) && is_meant_as_json(text_, schema)) {
    return sink.arguments(trim(text_));
  }
  if (state_ != State::kString) start_string(sink);
  sink.arguments("\"");
}

void M3Value::start_string(DeltaSink& sink) {
  state_ = State::kString;
  sink.arguments("\"");
  sink.arguments(json_escaped(text_));
}

}  // namespace dunlin::reply
