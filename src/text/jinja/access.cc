#include "text/jinja/access.h"

#include <algorithm>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/python_strings.h"
#include "text/utf8.h"

namespace dunlin::jinja {
namespace {

Value loop_attribute(const Loop& loop, std::string_view name) {
  const std::vector<Value>& items = loop.items.list()->items;
  const Integer index = loop.index, count = items.size();
  if (name == "index0") return index;
  if (name == "index") return index + 1;
  if (name == "first") return index == 0;
  if (name == "last") return index + 1 == count;
  if (name == "length") return count;
  if (name == "revindex") return count - index;
  if (name == "revindex0") return count - index - 1;
  if (name == "previtem" && index > 0) return items[loop.index - 1];
  if (name == "nextitem" && index + 1 < count) return items[loop.index + 1];
  if (name == "depth") return Integer{1};
  if (name == "depth0") return Integer{0};
  return {};
}

// What Python's getattr finds, less the methods that change their object, which the sandbox hides.
std::optional<Value> own_attribute(const Value& object, std::string_view name) {
  if (object.is<const Loop*>()) return loop_attribute(**object.get<const Loop*>(), name);
  if (object.is<Dict*>()) {
    const Value* found = (*object.get<Dict*>())->find(borrowed(name));
    return found ? std::optional(*found) : std::nullopt;
  }
  if (find_method(object, name)) return UncalledMethod{};
  if (object.dict() && (name == "pop" || name == "update" || name == "clear")) return Value();
  return std::nullopt;
}

// The byte at which the character with this index starts.
size_t char_offset(std::string_view text, Integer index) {
  size_t position = 0;
  for (; index > 0 && position < text.size(); --index) next_char(text, position);
  return position;
}

Value substring_of_chars(const Text& text, Integer start, Integer count) {
  const std::string_view rest = text.view.substr(char_offset(text.view, start));
  return substring(text, rest.substr(0, char_offset(rest, count)));
}

std::optional<Value> own_item(const Value& object, const Value& key) {
  if (object.dict()) {
    const Value* found = object.dict()->find(key);
    return found ? std::optional(*found) : std::nullopt;
  }
  if (!key.integer() || !(object.text() || object.is_sequence())) return std::nullopt;
  const Integer count = length(object), index = *key.integer() < 0 ? *key.integer() + count : *key.integer();
  if (index < 0 || index >= count) return std::nullopt;
  return object.text() ? substring_of_chars(*object.text(), index, 1)
                       : object.list()->items[static_cast<size_t>(index)];
}

void require_defined(const Value& object) {
  if (object.is<Undefined>()) object.reject("a value with members");
}

}  // namespace

Value attribute(const Value& object, std::string_view name) {
  require_defined(object);
  if (auto found = own_attribute(object, name)) return std::move(*found);
  return own_item(object, borrowed(name)).value_or(Undefined{name});
}

Value subscript(const Value& object, const Value& key) {
  require_defined(object);
  if (auto found = own_item(object, key)) return std::move(*found);
  if (!key.text()) return {};
  const Text& name = *key.text();
  return own_attribute(object, name.view).value_or(Undefined{name.owner ? "" : name.view});
}

Value slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (!object.text() && !object.is_sequence()) object.reject("a string or a list to slice");
  const Integer count = length(object), stride = step.is<None>() ? 1 : step.require_integer();
  if (stride == 0) fail("the step of a slice must not be zero");
  const Integer low = stride > 0 ? 0 : -1, high = low + count;
  const auto bound = [&](const Value& given, Integer otherwise) {
    if (given.is<None>()) return otherwise;
    const Integer index = given.require_integer();
    return std::clamp(index < 0 ? index + count : index, low, high);
  };
  const Integer first = bound(start, stride > 0 ? low : high), end = bound(stop, stride > 0 ? high : low);
  if (object.text() && stride == 1) return substring_of_chars(*object.text(), first, end - first);

  const Value all = iterate(object);
  List picked(all.list()->kind);
  for (Integer i = first; stride > 0 ? i < end : i > end; i += stride) {
    picked.append(all.list()->items[static_cast<size_t>(i)]);
  }
  if (!object.text()) return picked;
  std::string text;
  for (const Value& character : picked.items) text += character.text()->view;
  return text;
}

Value iterate(const Value& value) {
  if (value.list()) return value;
  List list;
  if (const Text* text = value.text()) {
    for (size_t start = 0, end = 0; start < text->view.size(); start = end) {
      next_char(text->view, end);
      list.append(substring(*text, text->view.substr(start, end - start)));
    }
  } else if (value.dict()) {
    for (const auto& entry : value.dict()->entries()) list.append(entry.first);
  } else if (!value.is<Undefined>()) {
    value.reject("a value to iterate over");
  }
  return list;
}

Integer length(const Value& value) {
  if (value.text()) return count_chars(value.text()->view);
  if (value.list() && value.list()->kind != List::Kind::kIterator) return value.list()->items.size();
  if (value.dict()) return value.dict()->entries().size();
  if (!value.is<Undefined>()) value.reject("a value with a length");
  return 0;
}

Value items_of(const Dict& dict, List::Kind kind) {
  List pairs(kind);
  for (const auto& [key, value] : dict.entries()) pairs.append(make_pair(key, value));
  return pairs;
}

}  // namespace dunlin::jinja
