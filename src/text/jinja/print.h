#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/jinja/value.h"

namespace dunlin::jinja {

// Appends what Python's str() gives.
void print(std::string& out, const Value& value);

// The same as a value. A string is not copied.
Text to_text(const Value& value);

struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string_view item_separator = ", ";
  std::string_view key_separator = ": ";
};

// What Python's json.dumps() gives.
std::string to_json(const Value& value, const JsonStyle& style);

}  // namespace dunlin::jinja
