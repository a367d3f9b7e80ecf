#include "text/jinja/value.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"

namespace dunlin::jinja {
namespace {

constexpr size_t kBytesPerWeight = 16;
constexpr size_t kMaxWeight = size_t{64} << 20;
constexpr size_t kMaxUnindexedKeys = 16;

void check_depth(int depth) {
  if (depth > kMaxValueDepth) fail("a value is nested more than {} levels deep", kMaxValueDepth);
}

template <class Pointer>
bool same_object(const Value& left, const Value& right) {
  return left.is<Pointer>() && right.is<Pointer>() && *left.get<Pointer>() == *right.get<Pointer>();
}

}  // namespace

Value::Value(std::string text) {
  auto owner = std::make_shared<std::string>(std::move(text));
  const std::string_view view = *owner;
  data_ = Text{view, std::move(owner)};
}

Value::Value(List list) : data_(std::make_shared<const List>(std::move(list))) {}

Value::Value(Dict dict) : data_(std::make_shared<const Dict>(std::move(dict))) {}

Value Value::from_json(const Json& json, int depth) {
  check_depth(depth);
  if (json.is_string()) return borrowed(json.get_ref<const std::string&>());
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned()) return Integer{json.get<uint64_t>()};
  if (json.is_number_integer()) return Integer{json.get<int64_t>()};
  if (json.is_number_float()) return json.get<double>();
  if (json.is_array()) {
    List list;
    list.items.reserve(json.size());
    for (const Json& item : json) list.append(from_json(item, depth + 1));
    return list;
  }
  if (!json.is_object()) return None{};
  Dict dict;
  for (const auto& [key, item] : json.get_ref<const Json::object_t&>()) {
    dict.set(borrowed(key), from_json(item, depth + 1));
  }
  return dict;
}

const List* Value::list() const {
  const auto* list = get<std::shared_ptr<const List>>();
  return list ? list->get() : nullptr;
}

const Dict* Value::dict() const {
  const auto* dict = get<std::shared_ptr<const Dict>>();
  return dict ? dict->get() : nullptr;
}

std::optional<Integer> Value::integer() const {
  if (is<bool>()) return *get<bool>();
  return is<Integer>() ? std::optional(*get<Integer>()) : std::nullopt;
}

std::optional<double> Value::number() const {
  if (const auto whole = integer()) return static_cast<double>(*whole);
  return is<double>() ? std::optional(*get<double>()) : std::nullopt;
}

bool Value::is_sequence() const { return list() && list()->kind <= List::Kind::kTuple; }

bool Value::truthy() const {
  if (is<bool>()) return *get<bool>();
  if (text()) return !text()->view.empty();
  if (list()) return !list()->items.empty() || list()->kind == List::Kind::kIterator;
  if (dict()) return !dict()->entries().empty();
  if (const auto real = number()) return *real != 0;
  return !is<Undefined>() && !is<None>();
}

std::string_view Value::type_name() const {
  static constexpr std::string_view kNames[] = {
      "an undefined value", "none",        "a boolean", "an integer", "a float",    "a string", "a list",
      "a mapping",          "a namespace", "a loop",    "a macro",    "a function", "a method"};
  static_assert(std::size(kNames) == std::variant_size_v<Variant>);
  if (list() && !is_sequence()) return "an iterator";
  return kNames[data_.index()];
}

void Value::reject(std::string_view wanted) const {
  if (is<Undefined>() && !get<Undefined>()->name.empty()) fail("'{}' is undefined", get<Undefined>()->name);
  fail("expected {}, but found {}", wanted, type_name());
}

const Text& Value::require_text() const {
  if (!text()) reject("a string");
  return *text();
}

Integer Value::require_integer() const {
  if (!integer()) reject("an integer");
  return *integer();
}

size_t Value::own_weight() const {
  if (text()) return 1 + text()->view.size() / kBytesPerWeight;
  return 1 + (list() ? list()->items.size() : dict() ? dict()->entries().size() : 0);
}

size_t Value::weight() const {
  return list() ? list()->extent.weight : dict() ? dict()->extent().weight : own_weight();
}

int Value::depth() const { return list() ? list()->extent.depth : dict() ? dict()->extent().depth : 0; }

bool operator==(const Value& left, const Value& right) {
  if (left.text() && right.text()) return left.text()->view == right.text()->view;
  if (left.integer() && right.integer()) return *left.integer() == *right.integer();
  if (left.number() && right.number()) return *left.number() == *right.number();
  if (left.list() && right.list()) {
    return left.list()->kind == right.list()->kind && left.list()->items == right.list()->items;
  }
  if (left.dict() && right.dict()) {
    return left.dict()->entries().size() == right.dict()->entries().size() &&
           std::ranges::all_of(left.dict()->entries(), [&](const auto& entry) {
             const Value* other = right.dict()->find(entry.first);
             return other && *other == entry.second;
           });
  }
  return (left.is<None>() && right.is<None>()) || (left.is<Undefined>() && right.is<Undefined>()) ||
         same_object<Dict*>(left, right) || same_object<const Loop*>(left, right) ||
         same_object<const Statement*>(left, right) || same_object<const Builtin*>(left, right);
}

void Extent::include(const Value& part) {
  weight += part.weight();
  depth = std::max(depth, part.depth() + 1);
  check_depth(depth);
  if (weight > kMaxWeight) fail("a value is too large");
}

void List::append(Value item) {
  if (items.size() == kMaxItems) fail("a list has more than {} items", kMaxItems);
  extent.include(item);
  items.push_back(std::move(item));
}

size_t Dict::position(const Value& key) const {
  if (key.text() && !index_.empty()) {
    const auto found = index_.find(key.text()->view);
    return found == index_.end() ? entries_.size() : found->second;
  }
  return std::ranges::find_if(entries_, [&](const auto& entry) { return entry.first == key; }) - entries_.begin();
}

void Dict::set(Value key, Value value) {
  extent_.include(key);
  extent_.include(value);
  if (const size_t place = position(key); place < entries_.size()) {
    entries_[place].second = std::move(value);
    return;
  }
  entries_.emplace_back(std::move(key), std::move(value));
  if (entries_.size() <= kMaxUnindexedKeys) return;
  for (size_t i = index_.empty() ? 0 : entries_.size() - 1; i < entries_.size(); ++i) {
    if (const Text* name = entries_[i].first.text()) index_.emplace(name->view, i);
  }
}

const Value* Dict::find(const Value& key) const {
  const size_t place = position(key);
  return place < entries_.size() ? &entries_[place].second : nullptr;
}

Value make_pair(Value first, Value second) {
  List pair(List::Kind::kTuple);
  pair.append(std::move(first));
  pair.append(std::move(second));
  return pair;
}

void check_text_size(size_t bytes) {
  if (bytes > kMaxTextBytes) fail("a text is longer than {} MiB", kMaxTextBytes >> 20);
}

void append_text(std::string& out, std::string_view text) {
  check_text_size(out.size() + text.size());
  out += text;
}

}  // namespace dunlin::jinja
