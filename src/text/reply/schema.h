#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/json_fwd.h"

// What a JSON schema says about the types of values. Nothing is validated, and what is not understood says nothing.
namespace dunlin::reply {

// The most subschemas that are looked at for one value, counting those behind $ref, anyOf, oneOf and allOf.
constexpr size_t kMaxBranches = 1024;

enum class Type : uint8_t { kNull, kBoolean, kInteger, kNumber, kString, kArray, kObject };

// In the order of Type.
inline constexpr std::array<std::string_view, 7> kTypeNames = {"null",   "boolean", "integer", "number",
                                                               "string", "array",   "object"};

Type type_of(const Json& value);

// Null unless the reference is a pointer to a part of `document`.
const Json* resolve(std::string_view reference, const Json& document);

struct SchemaNode;

// All the subschemas that may describe one value, in the order of their declaration.
class Schema {
 public:
  bool has_types() const;
  bool admits(Type type) const;

  // Whether `type` is declared ahead of the first string that may be any text.
  bool prefers_to_string(Type type) const;

  // The first declared type that is one of `fitting`, or that is a string which `text` may be.
  std::optional<Type> first_fit(std::span<const Type> fitting, const std::string& text) const;

  auto operator<=>(const Schema&) const = default;

 private:
  friend class SchemaIndex;
  std::vector<SchemaNode*> nodes_;
};

// Finds the schemas of members and items. It reads each subschema once, when first needed, and refers to the documents
// that it is given.
class SchemaIndex {
 public:
  SchemaIndex();
  ~SchemaIndex();

  Schema root(const Json& document);
  Schema member(const Schema& object, const std::string& key);
  Schema item(const Schema& array, size_t index);

  // Forgets the branches of a union that a member rules out, by its key or by a `const` or `enum` that lacks its text.
  void narrow(Schema& object, const std::string& key, const std::string& text);

 private:
  SchemaNode& node(const Json& source, const Json& document);
  void begin_search();
  void collect(const Json& source, const Json& document, Schema& schema);

  std::unordered_map<const Json*, std::unique_ptr<SchemaNode>> nodes_;
  uint64_t search_ = 0;
  size_t steps_ = 0;
};

}  // namespace dunlin::reply
