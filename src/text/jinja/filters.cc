#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>

#include "text/jinja/access.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/python_strings.h"

namespace dunlin::jinja {
namespace {

// Strings

template <Case kCase>
Value case_filter(const Call& call) {
  call.bind();
  return change_case(to_text(call.self).view, kCase);
}

// Unlike the method, the filter starts a word only after white space, a hyphen or an opening bracket.
Value title(const Call& call) {
  call.bind();
  const Text text = to_text(call.self);
  std::string out;
  for (std::string_view rest = text.view; !rest.empty();) {
    const size_t size = std::min(rest.find_first_of("- \t\n\v\f\r({[<"), rest.size() - 1) + 1;
    out += change_case(rest.substr(0, size), Case::kCapitalized);
    rest.remove_prefix(size);
  }
  return out;
}

Value trim(const Call& call) {
  const Text text = to_text(call.self);
  return substring(text, strip(text.view, Sides::kBoth, call.bind("chars")[0].optional_text()));
}

Value replace_filter(const Call& call) {
  const auto [old_text, new_text, count] = call.bind("old", "new", "count");
  return replace(to_text(call.self).view, to_text(old_text.value()).view, to_text(new_text.value()).view,
                 count.integer_or(-1));
}

Value string_filter(const Call& call) {
  call.bind();
  return to_text(call.self);
}

Value safe(const Call& call) {
  Text text = *string_filter(call).text();
  text.safe = true;
  return text;
}

Value escape(const Call& call) {
  const Text text = *string_filter(call).text();
  return text.safe ? Value(text) : safe({escape_html(text.view)});
}

// An indent is a text or a number of spaces.
std::string indent_text(const Value& width) {
  return std::string((width.text() ? width : apply(Operator::kMultiply, borrowed(" "), width)).require_text().view);
}

Value indent(const Call& call) {
  const auto [width, first, blank] = call.bind("width", "first", "blank");
  const std::string margin = indent_text(width.value_or(Integer{4}));
  const std::string text = std::string(call.self.require_text().view) + '\n';
  std::string out;
  bool is_first = true;
  for (const std::string_view line : split_lines(text)) {
    if (!is_first) out += '\n';
    if (std::exchange(is_first, false) ? first.flag() : blank.flag() || !line.empty()) append_text(out, margin);
    append_text(out, line);
  }
  return out;
}

Value tojson(const Call& call) {
  const auto [ensure_ascii, width, separators, sort_keys] =
      call.bind("ensure_ascii", "indent", "separators", "sort_keys");
  JsonStyle style{.ensure_ascii = ensure_ascii.flag(), .sort_keys = sort_keys.flag()};
  if (width.is_set()) {
    style.indent = indent_text(width.value());
    style.item_separator = ",";
  }
  if (separators.is_set()) {
    const List* pair = separators.value().list();
    if (!pair || pair->items.size() != 2) separators.value().reject("two separators");
    style.item_separator = pair->items[0].require_text().view;
    style.key_separator = pair->items[1].require_text().view;
  }
  return to_json(call.self, style);
}

// Numbers

std::optional<double> to_number(const Value& value) {
  if (value.is<Undefined>()) value.reject("a number");
  if (!value.text()) return value.number();
  std::string_view text = strip(value.text()->view);
  if (text.starts_with('+')) text.remove_prefix(1);
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

Value int_filter(const Call& call) {
  Value otherwise = call.bind("default")[0].value_or(Integer{0});
  if (const auto whole = call.self.integer()) return *whole;
  const auto number = to_number(call.self);
  if (!number || !std::isfinite(*number)) return otherwise;
  // Past this a double has lost digits that Python would keep.
  if (std::abs(*number) > 0x1p53) fail("the filter int is not supported on a number this large");
  return static_cast<Integer>(*number);
}

Value float_filter(const Call& call) {
  const Value otherwise = call.bind("default")[0].value_or(0.0);
  const auto number = to_number(call.self);
  return number ? Value(*number) : otherwise;
}

Value abs_filter(const Call& call) {
  call.bind();
  const Value negated = negate(call.self);
  return std::signbit(*negated.number()) ? negate(negated) : negated;
}

// Collections

// Follows a path such as "function.name" or "0".
Value follow(Value item, const Argument& path) {
  if (!path.is_set()) return item;
  if (!path.value().text()) return subscript(item, path.value());
  for (const std::string_view step : split(path.text(), ".", -1)) {
    int64_t index = 0;
    const bool is_index = !step.empty() && std::from_chars(step.begin(), step.end(), index).ptr == step.end();
    item = subscript(item, is_index ? Value(Integer{index}) : substring(*path.value().text(), step));
  }
  return item;
}

Value sort_key(Value key, const Argument& case_sensitive) {
  if (!key.text() || case_sensitive.flag()) return key;
  return change_case(key.text()->view, Case::kLower);
}

// The items, each paired with the key that it is compared by.
std::vector<std::pair<Value, Value>> keyed_items(const Value& source, const Argument& path,
                                                 const Argument& case_sensitive) {
  const Value all = iterate(source);
  std::vector<std::pair<Value, Value>> keyed;
  for (const Value& item : all.list()->items) keyed.emplace_back(sort_key(follow(item, path), case_sensitive), item);
  return keyed;
}

Value sorted(const Value& source, const Argument& path, const Argument& case_sensitive, bool reverse) {
  const auto keyed = keyed_items(source, path, case_sensitive);
  std::vector<size_t> order(keyed.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](size_t a, size_t b) {
    if (reverse) std::swap(a, b);
    return less(keyed[a].first, keyed[b].first);
  });
  List list;
  for (const size_t i : order) list.append(keyed[i].second);
  return list;
}

Value sort(const Call& call) {
  const auto [reverse, case_sensitive, path] = call.bind("reverse", "case_sensitive", "attribute");
  return sorted(call.self, path, case_sensitive, reverse.flag());
}

Value items(const Call& call) {
  if (call.self.is<Undefined>()) return List(List::Kind::kIterator);
  if (!call.self.dict()) call.self.reject("a mapping");
  return items_of(*call.self.dict(), List::Kind::kIterator);
}

Value dictsort(const Call& call) {
  const auto [case_sensitive, by, reverse] = call.bind("case_sensitive", "by", "reverse");
  if (!call.self.dict()) call.self.reject("a mapping");
  const Value part = Integer{by.optional_text() == "value"};
  return sorted(items(call), {.given = &part}, case_sensitive, reverse.flag());
}

template <bool kLargest>
Value extreme(const Call& call) {
  const auto [case_sensitive, path] = call.bind("case_sensitive", "attribute");
  const auto keyed = keyed_items(call.self, path, case_sensitive);
  const auto best = std::ranges::min_element(
      keyed, [](const auto& a, const auto& b) { return kLargest ? less(b.first, a.first) : less(a.first, b.first); });
  return best == keyed.end() ? Value() : best->second;
}

Value unique(const Call& call) {
  const auto [case_sensitive, path] = call.bind("case_sensitive", "attribute");
  Dict seen;
  List list(List::Kind::kIterator);
  for (const auto& [key, item] : keyed_items(call.self, path, case_sensitive)) {
    // Only strings are found by their hash.
    call.work->spend(key.weight() * (key.text() ? 1 : seen.entries().size()));
    if (seen.find(key)) continue;
    seen.set(key, None{});
    list.append(item);
  }
  return list;
}

Value sum(const Call& call) {
  const auto [path, start] = call.bind("attribute", "start");
  const Value all = iterate(call.self);
  Value total = start.value_or(Integer{0});
  for (const Value& item : all.list()->items) total = apply(Operator::kAdd, total, follow(item, path), *call.work);
  return total;
}

Value join(const Call& call) {
  const auto [separator, path] = call.bind("d", "attribute");
  const Value all = iterate(call.self);
  std::string out;
  for (const Value& item : all.list()->items) {
    if (separator.given && &item != all.list()->items.data()) print(out, separator.value());
    print(out, follow(item, path));
  }
  return out;
}

Value list_filter(const Call& call) {
  call.bind();
  List list = *iterate(call.self).list();
  list.kind = List::Kind::kList;
  return list;
}

Value reverse(const Call& call) {
  Value reversed = slice(call.self.text() ? call.self : list_filter(call), None{}, None{}, Integer{-1});
  if (reversed.text()) return reversed;
  List list = *reversed.list();
  // Jinja falls back on a list for what Python cannot reverse lazily.
  if (!call.self.list() || call.self.list()->kind != List::Kind::kIterator) list.kind = List::Kind::kIterator;
  return list;
}

template <bool kLast>
Value end_item(const Call& call) {
  call.bind();
  if (call.self.text()) return subscript(call.self, Integer{kLast ? -1 : 0});
  const Value all = iterate(call.self);
  const std::vector<Value>& members = all.list()->items;
  return members.empty() ? Value() : kLast ? members.back() : members.front();
}

Value length_filter(const Call& call) {
  call.bind();
  return length(call.self);
}

Value default_filter(const Call& call) {
  const auto [otherwise, boolean] = call.bind("default_value", "boolean");
  const bool is_missing = boolean.flag() ? !call.self.truthy() : call.self.is<Undefined>();
  return is_missing ? otherwise.value_or(borrowed("")) : call.self;
}

// A filter or test that another one calls by name, with the arguments after that name.
struct Delegate {
  static constexpr size_t kMaxArguments = 16;  // which bounds the recursion of map('map', 'map', ...)

  Delegate(const Call& outer, size_t position, const Builtin* (*find)(std::string_view))
      : call{.positional = {outer.positional.begin() + position + 1, outer.positional.end()},
             .named = outer.named,
             .work = outer.work} {
    if (call.positional.size() > kMaxArguments) fail("too many arguments");
    const std::string_view name = outer.positional[position].require_text().view;
    builtin = find(name);
    if (!builtin) fail("the filter or test '{}' is not supported", name);
  }

  Value operator()(Value item) {
    call.work->spend(builtin->reads_items ? item.own_weight() : 1);
    call.self = std::move(item);
    return builtin->call(call);
  }

  Call call;
  const Builtin* builtin;
};

// These filters take any false value, none included, for an empty list.
Value items_unless_false(const Value& value) { return value.truthy() ? iterate(value) : List(); }

Value map(const Call& call) {
  const Value all = items_unless_false(call.self);
  List list(List::Kind::kIterator);
  if (!call.positional.empty()) {
    Delegate filter(call, 0, find_filter);
    for (const Value& item : all.list()->items) list.append(filter(item));
    return list;
  }
  const auto [path, otherwise] = call.bind("attribute", "default");
  path.value();
  for (const Value& item : all.list()->items) {
    const Value found = follow(item, path);
    list.append(found.is<Undefined>() && otherwise.is_set() ? otherwise.value() : found);
  }
  return list;
}

template <bool kKeeps, bool kByAttribute>
Value select(const Call& call) {
  if (kByAttribute && call.positional.empty()) fail("the name of an attribute is missing");
  const Argument path{.given = kByAttribute ? call.positional.data() : nullptr};
  std::optional<Delegate> test;
  if (call.positional.size() > size_t{kByAttribute}) test.emplace(call, kByAttribute, find_test);
  const Value all = items_unless_false(call.self);
  List list(List::Kind::kIterator);
  for (const Value& item : all.list()->items) {
    const Value subject = follow(item, path);
    if ((test ? (*test)(subject) : subject).truthy() == kKeeps) list.append(item);
  }
  return list;
}

constexpr Builtin kFilters[] = {
    {"abs", abs_filter},
    {"capitalize", case_filter<Case::kCapitalized>},
    {"count", length_filter, false},
    {"d", default_filter, false},
    {"default", default_filter, false},
    {"dictsort", dictsort},
    {"e", escape},
    {"escape", escape},
    {"first", end_item<false>, false},
    {"float", float_filter},
    {"indent", indent},
    {"int", int_filter},
    {"items", items},
    {"join", join},
    {"last", end_item<true>, false},
    {"length", length_filter, false},
    {"list", list_filter},
    {"lower", case_filter<Case::kLower>},
    {"map", map},
    {"max", extreme<true>},
    {"min", extreme<false>},
    {"reject", select<false, false>},
    {"rejectattr", select<false, true>},
    {"replace", replace_filter},
    {"reverse", reverse},
    {"safe", safe},
    {"select", select<true, false>},
    {"selectattr", select<true, true>},
    {"sort", sort},
    {"string", string_filter},
    {"sum", sum},
    {"title", title},
    {"tojson", tojson},
    {"trim", trim},
    {"unique", unique},
    {"upper", case_filter<Case::kUpper>},
};

}  // namespace

const Builtin* find_filter(std::string_view name) { return find_builtin(kFilters, name); }

}  // namespace dunlin::jinja
