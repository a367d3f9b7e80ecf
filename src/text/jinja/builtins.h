#pragma once

#include <array>
#include <deque>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "text/jinja/value.h"
#include "text/jinja/work.h"

// The filters, tests, methods and functions that a template can call.
namespace dunlin::jinja {

// What the template's own raise_exception() throws.
class Raised : public Error {
 public:
  using Error::Error;
};

// What a call gave for one parameter.
struct Argument {
  std::string_view name;
  const Value* given = nullptr;

  const Value& value() const;  // throws an Error if none was given
  bool is_set() const { return given && !given->is<None>(); }
  bool flag() const { return given && given->truthy(); }
  Value value_or(const Value& otherwise) const { return given ? *given : otherwise; }
  int64_t integer_or(int64_t otherwise) const;
  std::string_view text() const { return value().require_text().view; }
  std::optional<std::string_view> optional_text() const { return is_set() ? std::optional(text()) : std::nullopt; }
};

struct Call {
  Value self;  // what is filtered or tested, or whose method is called
  std::vector<Value> positional;
  std::vector<std::pair<std::string_view, Value>> named;
  std::deque<Dict>* namespaces = nullptr;  // where a new one lives
  Work* work = nullptr;                    // for what takes more than reading `self` and writing the result

  // Matches the arguments with these parameters. Throws an Error for any that is left over.
  template <class... Names>
  std::array<Argument, sizeof...(Names)> bind(Names... names) const {
    std::array<Argument, sizeof...(Names)> arguments{Argument{names}...};
    fill(arguments);
    return arguments;
  }

  void fill(std::span<Argument> arguments) const;
};

struct Builtin {
  std::string_view name;
  Value (*call)(const Call&);
  bool reads_items = true;  // false if its time does not grow with a list that it is given
};

// Each gives null for an unknown name.
const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name);
const Builtin* find_filter(std::string_view name);
const Builtin* find_test(std::string_view name);
const Builtin* find_function(std::string_view name);
const Builtin* find_method(const Value& object, std::string_view name);

// Whether a template that calls a method of this name can be loaded.
bool is_known_method(std::string_view name);

// Throws an Error if the object has no such method.
Value call_method(std::string_view name, const Call& call);

}  // namespace dunlin::jinja
