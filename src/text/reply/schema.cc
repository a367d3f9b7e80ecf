#include "text/reply/schema.h"

#include <algorithm>
#include <charconv>
#include <unordered_set>

#include "base/json.h"

namespace dunlin::reply {

struct SchemaNode {
  const Json* document = nullptr;
  std::vector<Type> types;
  std::optional<std::unordered_set<std::string_view>> listed;  // the strings of its enum or const, if it has either
  std::vector<const Json*> branches;
  std::unordered_map<std::string_view, const Json*> properties;
  std::vector<const Json*> other_properties;
  bool closed = false;  // to other properties
  const Json* prefix_items = nullptr;
  const Json* other_items = nullptr;
  uint64_t last_search = 0;

  bool has(Type type) const { return std::ranges::find(types, type) != types.end(); }

  void add(Type type) {
    if (!has(type)) types.push_back(type);
  }
};

namespace {

const Json* field(const Json& schema, const char* key) {
  const auto found = schema.find(key);
  return found == schema.end() ? nullptr : &*found;
}

const Json* field(const Json& schema, const char* key, Json::value_t kind) {
  const Json* found = field(schema, key);
  return found && found->type() == kind ? found : nullptr;
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t at = 0; at < text.size(); ++at) {
    const char* digits = text.data() + at + 1;
    uint8_t byte = 0;
    const bool escape =
        text[at] == '%' && at + 2 < text.size() && std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    decoded += escape ? static_cast<char>(byte) : text[at];
    if (escape) at += 2;
  }
  return decoded;
}

void read_branches(const Json& source, SchemaNode& node) {
  if (const Json* reference = field(source, "$ref", Json::value_t::string)) {
    if (const Json* target = resolve(reference->get_ref<const std::string&>(), *node.document)) {
      node.branches.push_back(target);
    }
  }
  for (const char* key : {"allOf", "anyOf", "oneOf"}) {
    if (const Json* branches = field(source, key, Json::value_t::array)) {
      for (const Json& branch : *branches) node.branches.push_back(&branch);
    }
  }
}

void read_children(const Json& source, SchemaNode& node) {
  using enum Json::value_t;
  if (const Json* properties = field(source, "properties", object)) {
    for (const auto& [key, schema] : properties->get_ref<const Json::object_t&>()) node.properties[key] = &schema;
  }
  // Patterns are not matched: any of them may be the one.
  if (const Json* patterns = field(source, "patternProperties", object)) {
    for (const Json& schema : *patterns) node.other_properties.push_back(&schema);
  }
  if (const Json* others = field(source, "additionalProperties")) {
    if (others->is_object()) node.other_properties.push_back(others);
    node.closed = others->is_boolean() && !others->get<bool>() && node.other_properties.empty();
  }
  // Older drafts write a tuple as a list of `items`.
  const Json* tuple = field(source, "items", array);
  node.prefix_items = tuple ? tuple : field(source, "prefixItems", array);
  node.other_items = field(source, tuple ? "additionalItems" : "items", object);
}

void read_types(const Json& source, SchemaNode& node) {
  if (const Json* names = field(source, "type")) {
    for (const Json& name : *names) {  // a lone name iterates as itself
      if (!name.is_string()) continue;
      const auto known = std::ranges::find(kTypeNames, name.get_ref<const std::string&>());
      if (known != kTypeNames.end()) node.add(static_cast<Type>(known - kTypeNames.begin()));
    }
  }
  const bool declared = !node.types.empty();
  const auto list = [&](const Json& value) {
    if (!node.listed) node.listed.emplace();
    if (value.is_string()) node.listed->insert(value.get_ref<const std::string&>());
    if (!declared) node.add(type_of(value));
  };
  if (const Json* only = field(source, "const")) {
    list(*only);
  } else if (const Json* values = field(source, "enum", Json::value_t::array)) {
    for (const Json& value : *values) list(value);
  }
  if (node.types.empty()) {
    if (node.prefix_items || node.other_items) node.add(Type::kArray);
    if (field(source, "properties", Json::value_t::object) || !node.other_properties.empty()) node.add(Type::kObject);
  }
  const Json* nullable = field(source, "nullable", Json::value_t::boolean);  // OpenAPI's
  if (nullable && nullable->get<bool>() && !node.types.empty()) node.add(Type::kNull);
}

}  // namespace

Type type_of(const Json& value) {
  if (value.is_number()) return value.is_number_integer() ? Type::kInteger : Type::kNumber;
  if (value.is_structured()) return value.is_array() ? Type::kArray : Type::kObject;
  return value.is_string() ? Type::kString : value.is_boolean() ? Type::kBoolean : Type::kNull;
}

const Json* resolve(std::string_view reference, const Json& document) {
  if (!reference.starts_with('#')) return nullptr;
  try {
    return &document.at(Json::json_pointer(percent_decoded(reference.substr(1))));
  } catch (const Json::exception&) {
    return nullptr;
  }
}

bool Schema::has_types() const {
  return std::ranges::any_of(nodes_, [](const SchemaNode* node) { return !node->types.empty(); });
}

bool Schema::admits(Type type) const {
  return std::ranges::any_of(nodes_, [&](const SchemaNode* node) { return node->has(type); });
}

bool Schema::prefers_to_string(Type type) const {
  for (const SchemaNode* node : nodes_) {
    for (const Type declared : node->types) {
      if (declared == Type::kString && !node->listed) return false;
      if (declared == type) return true;
    }
  }
  return false;
}

std::optional<Type> Schema::first_fit(std::span<const Type> fitting, const std::string& text) const {
  for (const SchemaNode* node : nodes_) {
    for (const Type type : node->types) {
      const bool fits = type == Type::kString ? !node->listed || node->listed->contains(text)
                                              : std::ranges::find(fitting, type) != fitting.end();
      if (fits) return type;
    }
  }
  return std::nullopt;
}

SchemaIndex::SchemaIndex() = default;
SchemaIndex::~SchemaIndex() = default;

SchemaNode& SchemaIndex::node(const Json& source, const Json& document) {
  std::unique_ptr<SchemaNode>& known = nodes_[&source];
  if (!known) {
    known = std::make_unique<SchemaNode>();
    known->document = &document;
    read_branches(source, *known);
    read_children(source, *known);
    read_types(source, *known);
  }
  return *known;
}

void SchemaIndex::begin_search() {
  ++search_;
  steps_ = 0;
}

// A search visits a node once, which ends cycles and keeps shared branches from multiplying.
void SchemaIndex::collect(const Json& source, const Json& document, Schema& schema) {
  if (++steps_ > kMaxBranches) return;
  SchemaNode& found = node(source, document);
  if (found.last_search == search_) return;
  found.last_search = search_;
  schema.nodes_.push_back(&found);
  for (size_t i = 0; i < found.branches.size() && steps_ < kMaxBranches; ++i) {
    collect(*found.branches[i], document, schema);
  }
}

Schema SchemaIndex::root(const Json& document) {
  Schema schema;
  begin_search();
  collect(document, document, schema);
  return schema;
}

Schema SchemaIndex::member(const Schema& object, const std::string& key) {
  Schema schema;
  begin_search();
  for (const SchemaNode* parent : object.nodes_) {
    const auto declared = parent->properties.find(key);
    if (declared != parent->properties.end()) collect(*declared->second, *parent->document, schema);
  }
  if (!schema.nodes_.empty()) return schema;
  for (const SchemaNode* parent : object.nodes_) {
    for (size_t i = 0; i < parent->other_properties.size() && steps_ < kMaxBranches; ++i) {
      collect(*parent->other_properties[i], *parent->document, schema);
    }
  }
  return schema;
}

Schema SchemaIndex::item(const Schema& array, size_t index) {
  Schema schema;
  begin_search();
  for (const SchemaNode* parent : array.nodes_) {
    const Json* prefix = parent->prefix_items;
    const Json* source = prefix && index < prefix->size() ? &(*prefix)[index] : parent->other_items;
    if (source) collect(*source, *parent->document, schema);
  }
  return schema;
}

void SchemaIndex::narrow(Schema& object, const std::string& key, const std::string& text) {
  if (object.nodes_.size() < 2) return;
  std::vector<SchemaNode*> kept;
  bool accepted = false;
  for (SchemaNode* parent : object.nodes_) {
    const auto declared = parent->properties.find(key);
    if (declared == parent->properties.end()) {
      if (!parent->closed) kept.push_back(parent);
      continue;
    }
    const SchemaNode& property = node(*declared->second, *parent->document);
    const bool only_strings = property.types.size() == 1 && property.has(Type::kString);
    if (only_strings && property.listed && !property.listed->contains(text)) continue;
    kept.push_back(parent);
    accepted = true;
  }
  // A member that fits no branch says nothing about the others.
  if (accepted) object.nodes_ = std::move(kept);
}

}  // namespace dunlin::reply
