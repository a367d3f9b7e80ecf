#include "text/grammar/shapes.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <set>

#include "base/error.h"
#include "text/grammar/branches.h"
#include "text/grammar/grammar.h"
#include "text/utf8.h"

namespace dunlin::grammar {
namespace {

using reply::Type;

constexpr size_t kMaxShapes = 10'000;
constexpr size_t kMaxMembers = 1000;
constexpr int kMaxMultiples = 500;

// Larger bounds are not exact as doubles.
constexpr double kLargestBound = (int64_t{1} << 53) - 1;

// Digits are limited, so that a model cannot loop on them and every number is finite.
constexpr std::string_view kAnyInteger = "0|-?[1-9][0-9]{0,19}";
constexpr std::string_view kAnyNumber = R"(-?(0|[1-9][0-9]{0,19})(\.[0-9]{1,20})?([eE][+-]?[0-9]{1,2})?)";

const Json kNull, kTrue = true, kFalse = false;

bool has(const Branch& branch, const char* keyword) { return !values_of(branch, keyword, nullptr).empty(); }

Count read_count(const Branch& branch, const char* least, const char* most) {
  const auto read = [](const char* keyword, const Json& value) {
    const double number = value.get<double>();
    if (number < 0 || number != std::trunc(number)) fail("`{}` cannot be {}", keyword, value.dump());
    return static_cast<int64_t>(std::min<double>(number, Count::kUnbounded));
  };
  Count count;
  for (const Json* value : values_of(branch, least, &Json::is_number))
    count = count & Count{.min = read(least, *value)};
  for (const Json* value : values_of(branch, most, &Json::is_number)) count = count & Count{.max = read(most, *value)};
  return count;
}

// `sign` is 1 for the lower bound, and -1 for the upper.
std::optional<Bound> read_bound(const Branch& branch, const char* inclusive, const char* exclusive, int sign) {
  std::optional<Bound> tightest;
  const auto add = [&](const Json& value, bool excluded) {
    const Bound bound{value.get<double>(), excluded};
    if (!tightest || std::pair(sign * bound.value, excluded) > std::pair(sign * tightest->value, tightest->excluded)) {
      tightest = bound;
    }
  };
  for (const Json* schema : branch) {
    const std::vector<const Json*> flag = values_of({schema}, exclusive, nullptr);
    const bool is_draft4 = !flag.empty() && flag[0]->is_boolean();
    for (const Json* value : values_of({schema}, inclusive, &Json::is_number))
      add(*value, is_draft4 && *flag[0] == true);
    if (is_draft4) continue;
    for (const Json* value : values_of({schema}, exclusive, &Json::is_number)) add(*value, true);
  }
  return tightest;
}

struct Range {
  std::optional<Bound> low, high;

  explicit Range(const Branch& branch)
      : low(read_bound(branch, "minimum", "exclusiveMinimum", 1)),
        high(read_bound(branch, "maximum", "exclusiveMaximum", -1)) {}

  bool contains(double value) const {
    return (!low || (low->excluded ? value > low->value : value >= low->value)) &&
           (!high || (high->excluded ? value < high->value : value <= high->value));
  }
};

int64_t count_chars(std::string_view text) {
  int64_t count = 0;
  for (size_t at = 0; at < text.size(); ++count) next_char(text, at);
  return count;
}

// Among several kinds of object, an early member may be what tells M3's parser the types of the others.
void free_order(Shape& shape) {
  const auto is_object = [](const Form& form) { return std::holds_alternative<Object>(form); };
  if (std::ranges::count_if(shape, is_object) == 1)
    std::get<Object>(*std::ranges::find_if(shape, is_object)).any_order = true;
}

class ShapeReader {
 public:
  ShapeReader(const Json& schema, Enforcement enforcement) : finder_(schema, enforcement), enforcement_(enforcement) {
    shape_of({&schema});
    shape_of({});
  }

  std::vector<Shape> read() {
    std::vector<Shape> shapes;
    while (shapes.size() < found_.size()) {
      Shape shape;
      for (const Branch& branch : finder_.expand(*found_[shapes.size()])) read_forms(branch, shape);
      if (enforcement_ > Enforcement::kExact && enforcement_ < Enforcement::kInOrder) free_order(shape);
      shapes.push_back(std::move(shape));
    }
    return shapes;
  }

 private:
  ShapeId shape_of(Branch schemas) {
    const auto says_nothing = [](const Json* schema) { return *schema == true || *schema == Json::object(); };
    if (!found_.empty()) std::erase_if(schemas, says_nothing);
    const auto [known, is_new] = ids_.try_emplace(std::move(schemas), found_.size());
    if (is_new) found_.push_back(&known->first);
    if (found_.size() > kMaxShapes) fail("it has more than {} subschemas", kMaxShapes);
    return known->second;
  }

  void refuse_any(const Branch& branch, std::initializer_list<const char*> keywords,
                  std::string_view detail = "") const {
    for (const char* keyword : keywords) {
      if (has(branch, keyword)) cannot_enforce(enforcement_, keyword, detail);
    }
  }

  void read_forms(const Branch& branch, Shape& shape) {
    refuse_any(branch, {"not", "if", "$dynamicRef", "$recursiveRef"});
    const Types types = types_of(branch);
    if (const auto values = listed_values(branch)) {
      finder_.spend(values->size() * branch.size());
      for (const Json* value : *values) {
        if (fits(*value, types, branch)) shape.emplace_back(Constant{value});
      }
      return;
    }
    const bool objects = implies_object(branch);
    const bool arrays = !objects && !has(branch, "type") && (has(branch, "items") || has(branch, "prefixItems"));
    if (types.has(Type::kObject) && !arrays) shape.emplace_back(read_object(branch));
    if (types.has(Type::kArray) && !objects) shape.emplace_back(read_array(branch));
    if (objects || arrays) return;
    if (types.has(Type::kString)) shape.emplace_back(read_string(branch));
    if (types.has(Type::kInteger)) read_number(branch, !types.has(Type::kNumber), shape);
    if (types.has(Type::kBoolean)) shape.insert(shape.end(), {Constant{&kTrue}, Constant{&kFalse}});
    if (types.has(Type::kNull)) shape.emplace_back(Constant{&kNull});
  }

  // Whether a listed value meets the other keywords.
  bool fits(const Json& value, Types types, const Branch& branch) const {
    constexpr std::string_view kDetail = "beside `enum` or `const`";
    if (value.is_number()) {
      refuse_any(branch, {"multipleOf"}, kDetail);
      const double number = value.get<double>();
      return types.has(number == std::trunc(number) ? Type::kInteger : Type::kNumber) && Range(branch).contains(number);
    }
    if (!types.has(reply::type_of(value))) return false;
    if (value.is_string()) {
      refuse_any(branch, {"pattern"}, kDetail);
      const int64_t length = count_chars(value.get_ref<const std::string&>());
      return (read_count(branch, "minLength", "maxLength") & Count{length, length}).possible();
    }
    if (value.is_structured()) {
      refuse_any(branch,
                 {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "properties", "required",
                  "additionalProperties", "patternProperties", "propertyNames", "minProperties", "maxProperties"},
                 kDetail);
    }
    return true;
  }

  void read_number(const Branch& branch, bool integer, Shape& shape) const {
    Range range(branch);
    const int64_t step = read_step(branch, range, integer);
    if (!range.low && !range.high) {
      shape.emplace_back(Number{integer, false, std::string(integer ? kAnyInteger : kAnyNumber)});
      return;
    }
    if (!range.low || range.low->value < -kLargestBound) range.low = Bound{-kLargestBound};
    if (!range.high || range.high->value > kLargestBound) range.high = Bound{kLargestBound};
    if (range.low->value > range.high->value) return;
    if (!integer && step == 0) {
      if (const auto regex = decimal_range_regex(*range.low, *range.high))
        shape.emplace_back(Number{false, true, *regex});
      return;
    }
    auto first = static_cast<int64_t>(std::ceil(range.low->value));
    auto last = static_cast<int64_t>(std::floor(range.high->value));
    if (!range.contains(first)) ++first;
    if (!range.contains(last)) --last;
    if (step <= 1) {
      if (first <= last) shape.emplace_back(Number{true, true, integer_range_regex(first, last)});
      return;
    }
    std::vector<int64_t> multiples;
    for (int64_t value = first + (step - first % step) % step; value <= last; value += step) multiples.push_back(value);
    if (!multiples.empty()) shape.emplace_back(Number{true, true, fmt::to_string(fmt::join(multiples, "|"))});
  }

  // The `multipleOf` that can be enforced, or 0.
  int64_t read_step(const Branch& branch, const Range& range, bool integer) const {
    const std::vector<const Json*> steps = values_of(branch, "multipleOf", &Json::is_number);
    if (steps.empty()) return 0;
    const double step = steps[0]->get<double>();
    if (step <= 0) fail("`multipleOf` cannot be {}", steps[0]->dump());
    const bool few = range.low && range.high && (range.high->value - range.low->value) / step < kMaxMultiples;
    if (steps.size() == 1 && step == std::trunc(step) && step < kLargestBound && (few || (step == 1 && integer))) {
      return static_cast<int64_t>(step);
    }
    cannot_enforce(enforcement_, "multipleOf",
                   fmt::format("unless it is an integer, and the bounds leave at most {} multiples", kMaxMultiples));
    return 0;
  }

  Pattern read_string(const Branch& branch) const {
    const Count length = read_count(branch, "minLength", "maxLength");
    if (enforcement_ >= Enforcement::kWithoutPatterns) return {.repeats = length};
    const std::vector<const Json*> sources = values_of(branch, "pattern", &Json::is_string);
    if (sources.size() > 1) cannot_enforce(enforcement_, "pattern", "more than once for a string");
    std::vector<Pattern> readings(1);
    bool has_endings = false;
    for (const Json* name : values_of(branch, "format", &Json::is_string)) {
      const std::optional<Pattern> format = Pattern::of_format(name->get_ref<const std::string&>());
      if (!format) continue;
      readings = {*format};
      has_endings = *name == "email" || *name == "hostname" || *name == "uri";
    }
    try {
      if (!sources.empty()) {
        readings = Pattern::parse_search(sources[0]->get_ref<const std::string&>());
        has_endings = false;
      }
    } catch (const Error& error) {
      cannot_enforce(enforcement_, "pattern", fmt::format("for {:.200}, as {}", sources[0]->dump(), error.what()));
    }
    for (Pattern& pattern : readings) {
      if (pattern.limit_length(length) || (has_endings && pattern.limit_format_length(length))) return pattern;
    }
    refuse_any(branch, {"minLength", "maxLength"}, "together with this `pattern` or `format`");
    return readings[0];
  }

  Array read_array(const Branch& branch) {
    refuse_any(branch, {"contains", "unevaluatedItems"});
    Array array{.size = read_count(branch, "minItems", "maxItems")};
    for (const Json* unique : values_of(branch, "uniqueItems", &Json::is_boolean)) {
      if (*unique == true && array.size.max > 1) cannot_enforce(enforcement_, "uniqueItems");
    }
    for (size_t index = 0;; ++index) {
      finder_.spend(branch.size());
      Branch schemas;
      bool in_tuple = false;
      for (const Json* schema : branch) {
        // Older drafts write a tuple as a list of `items`.
        const bool old = schema->contains("items") && schema->at("items").is_array();
        const Branch tuple = values_of({schema}, old ? "items" : "prefixItems", &Json::is_array);
        const bool named = !tuple.empty() && index < tuple[0]->size();
        const Branch own =
            named ? Branch{&tuple[0]->at(index)} : values_of({schema}, old ? "additionalItems" : "items", nullptr);
        schemas.insert(schemas.end(), own.begin(), own.end());
        in_tuple = in_tuple || named;
      }
      array.other_items = shape_of(schemas);
      if (!in_tuple) return array;
      array.first_items.push_back(array.other_items);
    }
  }

  Object read_object(const Branch& branch) {
    refuse_any(branch,
               {"patternProperties", "dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"});
    for (const Json* names : values_of(branch, "propertyNames", nullptr)) {
      if (*names != true && *names != Json{{"type", "string"}}) cannot_enforce(enforcement_, "propertyNames");
    }
    const std::vector<std::string> required_list = required_keys(branch);
    const std::set<std::string> required(required_list.begin(), required_list.end());
    Object object{.size = read_count(branch, "minProperties", "maxProperties")};
    std::set<std::string> named;
    const auto add = [&](const std::string& key) {
      if (!named.insert(key).second) return;
      if (named.size() > kMaxMembers) fail("an object has more than {} members", kMaxMembers);
      finder_.spend(branch.size());
      object.members.push_back({key, shape_of(member_schemas(branch, key)), required.contains(key)});
    };
    for (const Json* properties : values_of(branch, "properties", &Json::is_object)) {
      for (const auto& [key, schema] : properties->items()) add(key);
    }
    std::ranges::for_each(required_list, add);
    if (named.empty() && (!has(branch, "properties") || has(branch, "additionalProperties"))) {
      object.any_key = shape_of(member_schemas(branch, std::nullopt));
    }
    if (object.size.min > std::max<int64_t>(std::ssize(required), 1)) {
      cannot_enforce(enforcement_, "minProperties", "above 1 and the number of required members");
    }
    if (object.size.max < std::ssize(named)) {
      cannot_enforce(enforcement_, "maxProperties", "below the number of `properties`");
    }
    object.size.min = object.size.min > 0 || !required.empty() ? 1 : 0;
    if (!object.any_key) object.size.max = Count::kUnbounded;
    return object;
  }

  BranchFinder finder_;
  Enforcement enforcement_;
  std::map<Branch, ShapeId> ids_;
  std::vector<const Branch*> found_;  // by ShapeId
};

// The most items that the array can have, of those that are `possible`.
int64_t most_items(const Array& array, const std::vector<bool>& possible) {
  const auto gap = std::ranges::find_if(array.first_items, [&](ShapeId item) { return !possible[item]; });
  if (gap == array.first_items.end() && possible[array.other_items]) return array.size.max;
  return std::min<int64_t>(array.size.max, gap - array.first_items.begin());
}

bool is_possible(const Form& form, const std::vector<bool>& possible) {
  if (const auto* pattern = std::get_if<Pattern>(&form)) return pattern->repeats.possible();
  if (const auto* array = std::get_if<Array>(&form)) return array->size.min <= most_items(*array, possible);
  const auto* object = std::get_if<Object>(&form);
  if (!object) return true;
  bool has_member = object->any_key && possible[*object->any_key] && object->size.max > 0;
  for (const Member& member : object->members) {
    if (member.required && !possible[member.value]) return false;
    has_member = has_member || possible[member.value];
  }
  return has_member || object->size.min == 0;
}

// Otherwise a reply could start what it can never finish.
void remove_dead_ends(std::vector<Shape>& shapes) {
  std::vector<bool> possible(shapes.size());
  const auto viable = [&](const Form& form) { return is_possible(form, possible); };
  for (bool changed = true; std::exchange(changed, false);) {
    for (ShapeId id = shapes.size(); id-- > 0;) {
      if (!possible[id] && std::ranges::any_of(shapes[id], viable)) possible[id] = changed = true;
    }
  }
  for (Shape& shape : shapes) {
    std::erase_if(shape, std::not_fn(viable));
    for (Form& form : shape) {
      if (auto* array = std::get_if<Array>(&form)) array->size.max = most_items(*array, possible);
      if (auto* object = std::get_if<Object>(&form)) {
        std::erase_if(object->members, [&](const Member& member) { return !possible[member.value]; });
        if (object->any_key && (!possible[*object->any_key] || object->size.max == 0)) object->any_key.reset();
      }
    }
  }
}

}  // namespace

void cannot_enforce(Enforcement enforcement, std::string_view keyword, std::string_view detail) {
  if (enforcement == Enforcement::kExact)
    fail("`{}` cannot be enforced{}{}", keyword, detail.empty() ? "" : " ", detail);
}

std::vector<Shape> read_shapes(const Json& schema, Enforcement enforcement) {
  if (schema.dump().size() > kMaxSchemaBytes) fail("it is longer than {} bytes", kMaxSchemaBytes);
  std::vector<Shape> shapes = ShapeReader(schema, enforcement).read();
  remove_dead_ends(shapes);
  if (shapes[kRootShape].empty()) fail("no value fits it");
  return shapes;
}

}  // namespace dunlin::grammar
