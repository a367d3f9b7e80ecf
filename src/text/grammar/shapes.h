#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/json_fwd.h"
#include "text/grammar/pattern.h"

// A JSON schema, reduced to the values that a grammar will write for it. All of them are valid, but they need not be
// all the valid ones: an object's members may have to come in one order, for example.
namespace dunlin::grammar {

constexpr size_t kMaxSchemaBytes = 1 << 20;

// What becomes of a keyword that no grammar can follow: an Error that names it, or nothing. The later ones are for a
// grammar that turns out too large or too slow, and each gives up more.
enum class Enforcement : uint8_t { kExact, kBestEffort, kWithoutPatterns, kInOrder, kNone };

void cannot_enforce(Enforcement enforcement, std::string_view keyword, std::string_view detail = "");

using ShapeId = size_t;
constexpr ShapeId kRootShape = 0;
constexpr ShapeId kAnyShape = 1;

struct Constant {
  const Json* value;  // in the schema, or static
};

struct Number {
  bool integer;
  bool bounded;
  std::string regex;
};

struct Array {
  std::vector<ShapeId> first_items;
  ShapeId other_items;
  Count size;
};

struct Member {
  std::string key;
  ShapeId value;
  bool required;
};

// It has either named members, or any keys at all.
struct Object {
  std::vector<Member> members;
  std::optional<ShapeId> any_key;
  Count size;  // of named members it says only whether there must be one
  bool any_order = false;
};

using Form = std::variant<Constant, Number, Pattern, Array, Object>;

// A value has one of its shape's forms. Every form has a finite value, and needs only shapes that have a form.
using Shape = std::vector<Form>;

// By ShapeId. Throws an Error if the schema is invalid or too large, or if nothing fits it.
std::vector<Shape> read_shapes(const Json& schema, Enforcement enforcement);

}  // namespace dunlin::grammar
