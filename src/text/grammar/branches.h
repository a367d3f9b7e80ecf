#pragma once

#include <bitset>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/grammar/shapes.h"
#include "text/reply/schema.h"

// The logic of a JSON schema: $ref, allOf, anyOf and oneOf.
namespace dunlin::grammar {

// Subschemas that must all hold.
using Branch = std::vector<const Json*>;

struct Types : std::bitset<reply::kTypeNames.size()> {
  bool has(reply::Type type) const { return test(static_cast<size_t>(type)); }
};

// What each subschema of the branch that has this keyword gives for it. Throws an Error for one that is not `valid`.
std::vector<const Json*> values_of(const Branch& branch, const char* keyword, bool (Json::*valid)() const noexcept);

Types types_of(const Branch& branch);

// Whether it has `properties` but no `type`. Only objects are written for it then.
bool implies_object(const Branch& branch);

// The values that every `enum` and `const` of the branch allows, if it has any.
std::optional<std::vector<const Json*>> listed_values(const Branch& branch);

std::vector<std::string> required_keys(const Branch& branch);

// The subschemas for a member of an object. Without a key, for one that `properties` does not name.
Branch member_schemas(const Branch& branch, const std::optional<std::string>& key);

class BranchFinder {
 public:
  BranchFinder(const Json& document, Enforcement enforcement) : document_(document), enforcement_(enforcement) {}

  // The ways to satisfy all of `schemas`. Their own logic has been followed, and so can be ignored.
  std::vector<Branch> expand(const Branch& schemas, int depth = 0);

  // Counts work towards a limit, and throws an Error there.
  void spend(size_t steps);

 private:
  std::vector<Branch> expand_one(const Json& schema, int depth);
  std::vector<Branch> expand_union(const Json& schemas, bool exclusive, int depth);
  std::vector<Branch> cross(const std::vector<Branch>& left, const std::vector<Branch>& right);
  bool are_apart(const std::vector<Branch>& left, const std::vector<Branch>& right, int depth, bool by_members);
  bool key_tells_apart(const Branch& requiring, const Branch& other, int depth);

  const Json& document_;
  Enforcement enforcement_;
  size_t steps_ = 0;
};

}  // namespace dunlin::grammar
