#include "text/grammar/branches.h"

#include <algorithm>
#include <set>

#include "base/error.h"

namespace dunlin::grammar {
namespace {

using reply::Type;

constexpr int kMaxLogicDepth = 32;
constexpr size_t kMaxAlternatives = 256;
constexpr size_t kMaxSteps = 1'000'000;

// Compares as JSON Schema does, whatever the order of keys.
nlohmann::json unordered(const Json& value) { return value; }

void keep_common(std::vector<const Json*>& values, const std::vector<const Json*>& others) {
  std::set<nlohmann::json> allowed;
  for (const Json* other : others) allowed.insert(unordered(*other));
  std::erase_if(values, [&](const Json* value) { return !allowed.contains(unordered(*value)); });
}

}  // namespace

std::vector<const Json*> values_of(const Branch& branch, const char* keyword, bool (Json::*valid)() const noexcept) {
  std::vector<const Json*> values;
  for (const Json* schema : branch) {
    const auto found = schema->find(keyword);
    if (found == schema->end()) continue;
    if (valid && !((*found).*valid)()) fail("`{}` cannot be {:.40}", keyword, found->dump());
    values.push_back(&*found);
  }
  return values;
}

Types types_of(const Branch& branch) {
  Types common;
  common.set();
  for (const Json* names : values_of(branch, "type", nullptr)) {
    Types types;
    for (const Json& name : *names) {  // a lone name iterates as itself
      const auto known = std::ranges::find(reply::kTypeNames, name.is_string() ? name.get<std::string>() : "");
      if (known == reply::kTypeNames.end()) fail("`type` cannot be {:.40}", name.dump());
      types.set(known - reply::kTypeNames.begin());
    }
    if (types.has(Type::kNumber)) types.set(static_cast<size_t>(Type::kInteger));
    common &= types;
  }
  return common;
}

bool implies_object(const Branch& branch) {
  return values_of(branch, "type", nullptr).empty() && !values_of(branch, "properties", nullptr).empty();
}

std::optional<std::vector<const Json*>> listed_values(const Branch& branch) {
  std::optional<std::vector<const Json*>> common;
  const auto allow_only = [&](const std::vector<const Json*>& values) {
    if (common) return keep_common(*common, values);
    common = values;
  };
  for (const Json* value : values_of(branch, "const", nullptr)) allow_only({value});
  for (const Json* list : values_of(branch, "enum", &Json::is_array)) {
    std::vector<const Json*> values;
    for (const Json& value : *list) values.push_back(&value);
    allow_only(values);
  }
  return common;
}

std::vector<std::string> required_keys(const Branch& branch) {
  std::vector<std::string> keys;
  for (const Json* list : values_of(branch, "required", &Json::is_array)) {
    for (const Json& key : *list) {
      if (!key.is_string()) fail("`required` cannot hold {:.40}", key.dump());
      keys.push_back(key.get<std::string>());
    }
  }
  return keys;
}

Branch member_schemas(const Branch& branch, const std::optional<std::string>& key) {
  Branch schemas;
  for (const Json* schema : branch) {
    Branch own;
    if (key) own = values_of(values_of({schema}, "properties", &Json::is_object), key->c_str(), nullptr);
    if (own.empty()) own = values_of({schema}, "additionalProperties", nullptr);
    schemas.insert(schemas.end(), own.begin(), own.end());
  }
  return schemas;
}

void BranchFinder::spend(size_t steps) {
  steps_ += steps;
  if (steps_ > kMaxSteps) fail("it takes more than {} steps to read", kMaxSteps);
}

std::vector<Branch> BranchFinder::expand(const Branch& schemas, int depth) {
  std::vector<Branch> branches(1);
  for (const Json* schema : schemas) branches = cross(branches, expand_one(*schema, depth));
  return branches;
}

std::vector<Branch> BranchFinder::expand_one(const Json& schema, int depth) {
  spend(1);
  if (schema.is_boolean()) return std::vector<Branch>(schema.get<bool>() ? 1 : 0);
  if (!schema.is_object()) fail("{:.40} is not a schema", schema.dump());
  if (depth > kMaxLogicDepth)
    fail("`$ref`, `allOf`, `anyOf` and `oneOf` loop, or nest more than {} deep", kMaxLogicDepth);
  const Branch self = {&schema};
  Branch also;
  for (const Json* reference : values_of(self, "$ref", &Json::is_string)) {
    const Json* target = reply::resolve(reference->get_ref<const std::string&>(), document_);
    if (!target) fail("`$ref` {:.200} does not point into the schema", reference->dump());
    also.push_back(target);
  }
  for (const Json* parts : values_of(self, "allOf", &Json::is_array)) {
    for (const Json& part : *parts) also.push_back(&part);
  }
  std::vector<Branch> branches = cross({self}, expand(also, depth + 1));
  for (const bool exclusive : {false, true}) {
    for (const Json* parts : values_of(self, exclusive ? "oneOf" : "anyOf", &Json::is_array)) {
      branches = cross(branches, expand_union(*parts, exclusive, depth + 1));
    }
  }
  return branches;
}

std::vector<Branch> BranchFinder::expand_union(const Json& schemas, bool exclusive, int depth) {
  std::vector<Branch> branches;
  for (const Json& schema : schemas) {
    const std::vector<Branch> more = expand_one(schema, depth);
    if (exclusive && enforcement_ == Enforcement::kExact && !are_apart(branches, more, depth, true)) {
      cannot_enforce(enforcement_, "oneOf", "unless a type, a constant or a required member tells its branches apart");
    }
    branches.insert(branches.end(), more.begin(), more.end());
  }
  return branches;
}

std::vector<Branch> BranchFinder::cross(const std::vector<Branch>& left, const std::vector<Branch>& right) {
  if (left.size() * right.size() > kMaxAlternatives) fail("a value has more than {} alternatives", kMaxAlternatives);
  std::vector<Branch> branches;
  for (const Branch& first : left) {
    for (const Branch& second : right) {
      spend((first.size() + 1) * (second.size() + 1));
      Branch& both = branches.emplace_back(first);
      for (const Json* schema : second) {
        if (std::ranges::find(first, schema) == first.end()) both.push_back(schema);
      }
    }
  }
  return branches;
}

// Whether it is plain that no value fits both.
bool BranchFinder::are_apart(const std::vector<Branch>& left, const std::vector<Branch>& right, int depth,
                             bool by_members) {
  for (const Branch& first : left) {
    for (const Branch& second : right) {
      const Branch both = cross({first}, {second})[0];
      const Types types = types_of(both);
      for (const Json* list : values_of(both, "enum", &Json::is_array)) spend(list->size());
      if (const auto values = listed_values(both)) {
        const auto fits = [&](const Json* value) {
          return types.has(value->is_number() ? Type::kInteger : reply::type_of(*value));
        };
        if (std::ranges::none_of(*values, fits)) continue;
      }
      if (types.none()) continue;
      const bool objects =
          types.has(Type::kObject) && (types.count() == 1 || (implies_object(first) && implies_object(second)));
      if (!by_members || !objects) return false;
      if (!key_tells_apart(first, second, depth) && !key_tells_apart(second, first, depth)) return false;
    }
  }
  return true;
}

bool BranchFinder::key_tells_apart(const Branch& requiring, const Branch& other, int depth) {
  return std::ranges::any_of(required_keys(requiring), [&](const std::string& key) {
    return are_apart(expand(member_schemas(requiring, key), depth + 1), expand(member_schemas(other, key), depth + 1),
                     depth, false);
  });
}

}  // namespace dunlin::grammar
