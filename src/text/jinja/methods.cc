#include <algorithm>

#include "text/jinja/access.h"
#include "text/jinja/builtins.h"
#include "text/jinja/python_strings.h"

namespace dunlin::jinja {
namespace {

std::string_view self_text(const Call& call) { return call.self.text()->view; }

Value list_of_pieces(const Call& call, const std::vector<std::string_view>& pieces) {
  List list;
  for (const std::string_view piece : pieces) list.append(substring(*call.self.text(), piece));
  return list;
}

template <Sides kSides>
Value strip_method(const Call& call) {
  return substring(*call.self.text(), strip(self_text(call), kSides, call.bind("chars")[0].optional_text()));
}

template <Case kCase>
Value case_method(const Call& call) {
  call.bind();
  return change_case(self_text(call), kCase);
}

template <Sides kSide>
Value has_affix(const Call& call) {
  const auto matches = [text = self_text(call)](const Value& affix) {
    const std::string_view wanted = affix.require_text().view;
    return kSide == Sides::kLeft ? text.starts_with(wanted) : text.ends_with(wanted);
  };
  const auto [affix] = call.bind("affix");
  const List* choices = affix.value().list();
  if (choices && choices->kind == List::Kind::kTuple) return std::ranges::any_of(choices->items, matches);
  return matches(affix.value());
}

Value split_method(const Call& call) {
  const auto [separator, limit] = call.bind("sep", "maxsplit");
  return list_of_pieces(call, split(self_text(call), separator.optional_text(), limit.integer_or(-1)));
}

Value split_lines_method(const Call& call) {
  call.bind();
  return list_of_pieces(call, split_lines(self_text(call)));
}

Value replace_method(const Call& call) {
  const auto [old_text, new_text, count] = call.bind("old", "new", "count");
  return replace(self_text(call), old_text.text(), new_text.text(), count.integer_or(-1));
}

Value join_method(const Call& call) {
  const Value all = iterate(call.bind("iterable")[0].value());
  std::string out;
  for (const Value& item : all.list()->items) {
    if (&item != all.list()->items.data()) append_text(out, self_text(call));
    append_text(out, item.require_text().view);
  }
  return out;
}

Value find_in_text(const Call& call) {
  const size_t place = find_text(self_text(call), call.bind("sub")[0].text());
  return place == std::string_view::npos ? Integer{-1} : Integer{count_chars(self_text(call).substr(0, place))};
}

Value count_in_text(const Call& call) {
  const std::string_view needle = call.bind("sub")[0].text();
  return Integer{needle.empty() ? count_chars(self_text(call)) + 1 : split(self_text(call), needle, -1).size() - 1};
}

constexpr Builtin kTextMethods[] = {
    {"capitalize", case_method<Case::kCapitalized>},
    {"count", count_in_text},
    {"endswith", has_affix<Sides::kRight>},
    {"find", find_in_text},
    {"join", join_method},
    {"lower", case_method<Case::kLower>},
    {"lstrip", strip_method<Sides::kLeft>},
    {"replace", replace_method},
    {"rstrip", strip_method<Sides::kRight>},
    {"split", split_method},
    {"splitlines", split_lines_method},
    {"startswith", has_affix<Sides::kLeft>},
    {"strip", strip_method<Sides::kBoth>},
    {"title", case_method<Case::kTitle>},
    {"upper", case_method<Case::kUpper>},
};

template <Value std::pair<Value, Value>::* kPart>
Value dict_view(const Call& call) {
  call.bind();
  List view(List::Kind::kView);
  for (const auto& entry : call.self.dict()->entries()) view.append(entry.*kPart);
  return view;
}

Value dict_items(const Call& call) {
  call.bind();
  return items_of(*call.self.dict(), List::Kind::kView);
}

Value dict_get(const Call& call) {
  const auto [key, otherwise] = call.bind("key", "default");
  const Value* found = call.self.dict()->find(key.value());
  return found ? *found : otherwise.value_or(None{});
}

constexpr Builtin kDictMethods[] = {
    {"get", dict_get},
    {"items", dict_items},
    {"keys", dict_view<&std::pair<Value, Value>::first>},
    {"values", dict_view<&std::pair<Value, Value>::second>},
};

// transformers loads a template that calls these, and fails only if the call is reached.
bool is_mutating(std::string_view name) {
  return name == "append" || name == "extend" || name == "pop" || name == "update";
}

}  // namespace

const Builtin* find_method(const Value& object, std::string_view name) {
  return object.text() ? find_builtin(kTextMethods, name) : object.dict() ? find_builtin(kDictMethods, name) : nullptr;
}

bool is_known_method(std::string_view name) {
  return find_builtin(kTextMethods, name) || find_builtin(kDictMethods, name) || is_mutating(name);
}

Value call_method(std::string_view name, const Call& call) {
  if (const Builtin* method = find_method(call.self, name)) return method->call(call);
  if (is_mutating(name)) fail("a template may not change a value with {}()", name);
  call.self.reject(fmt::format("a value with the method {}()", name));
}

}  // namespace dunlin::jinja
