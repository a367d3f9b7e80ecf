#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

#include "base/json_fwd.h"

// The values of a template, with Python's meanings. Copying one never copies text or items.
namespace dunlin::jinja {

constexpr size_t kMaxTextBytes = size_t{256} << 20;
constexpr size_t kMaxItems = size_t{4} << 20;
constexpr int kMaxValueDepth = 256;

using Integer = __int128_t;  // holds JSON's signed and unsigned integers alike

struct Undefined {
  std::string_view name;  // for errors; a view of the template
};

struct None {};

// A method that was looked up but not called, such as `schema.items`.
struct UncalledMethod {};

struct Text {
  std::string_view view;
  std::shared_ptr<std::string> owner;  // null for a view of the template or of the variables
  bool safe = false;                   // from the filter `safe`: `+` escapes HTML in the other operand
};

struct Builtin;
class Dict;
struct List;
struct Loop;
struct Statement;

class Value {
 public:
  // The plain pointers are a namespace, a loop, a macro and a function. The rendering owns the first two.
  using Variant =
      std::variant<Undefined, None, bool, Integer, double, Text, std::shared_ptr<const List>,
                   std::shared_ptr<const Dict>, Dict*, const Loop*, const Statement*, const Builtin*, UncalledMethod>;

  Value() = default;
  Value(Undefined undefined) : data_(undefined) {}
  Value(None none) : data_(none) {}
  Value(bool boolean) : data_(boolean) {}
  Value(Integer integer) : data_(integer) {}
  Value(double real) : data_(real) {}
  Value(Text text) : data_(std::move(text)) {}
  Value(UncalledMethod method) : data_(method) {}
  Value(std::string text);
  Value(List list);
  Value(Dict dict);
  template <class Object>
  Value(Object* object) : data_(object) {}

  // The result views the document's strings.
  static Value from_json(const Json& json, int depth = 0);

  template <class Type>
  const Type* get() const {
    return std::get_if<Type>(&data_);
  }
  template <class Type>
  bool is() const {
    return std::holds_alternative<Type>(data_);
  }
  const Text* text() const { return get<Text>(); }
  const List* list() const;
  const Dict* dict() const;
  std::optional<Integer> integer() const;  // a boolean is one too
  std::optional<double> number() const;

  bool is_sequence() const;  // a list or a tuple
  bool truthy() const;
  std::string_view type_name() const;

  // Throws an Error that says this value was found where `wanted` was needed.
  [[noreturn]] void reject(std::string_view wanted) const;
  const Text& require_text() const;
  Integer require_integer() const;

  // A rough measure of size, in values or 16-byte pieces of text: with all that it holds, or without.
  size_t weight() const;
  size_t own_weight() const;
  int depth() const;

  friend bool operator==(const Value& left, const Value& right);

 private:
  Variant data_;
};

// Bounds what recursion over a value can cost, however its parts are shared.
struct Extent {
  size_t weight = 1;
  int depth = 1;

  void include(const Value& part);
};

struct List {
  // A view, from dict.items() and the like, has no subscripts. An iterator has no length either, and is always true.
  enum class Kind { kList, kTuple, kView, kIterator };

  explicit List(Kind list_kind = Kind::kList) : kind(list_kind) {}
  void append(Value item);

  Kind kind;
  std::vector<Value> items;
  Extent extent;
};

// Keeps its keys in order.
class Dict {
 public:
  void set(Value key, Value value);
  const Value* find(const Value& key) const;
  const std::vector<std::pair<Value, Value>>& entries() const { return entries_; }
  const Extent& extent() const { return extent_; }

  // For a namespace, whose entries are replaced without end and which is never recursed into.
  void forget_extent() { extent_ = {}; }

 private:
  size_t position(const Value& key) const;

  std::vector<std::pair<Value, Value>> entries_;
  std::unordered_map<std::string_view, size_t> index_;  // of the string keys, once there are many
  Extent extent_;
};

struct Loop {
  Value items;  // a list
  size_t index = 0;
};

// A value that views text which outlives the rendering.
inline Value borrowed(std::string_view text) { return Text{text}; }

// `part` is a view into `whole`.
inline Value substring(const Text& whole, std::string_view part) { return Text{part, whole.owner}; }

Value make_pair(Value first, Value second);

// Throws an Error past kMaxTextBytes.
void check_text_size(size_t bytes);
void append_text(std::string& out, std::string_view text);

}  // namespace dunlin::jinja
