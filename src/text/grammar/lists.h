#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "text/grammar/ebnf.h"
#include "text/grammar/shapes.h"

// The lists of items and of members, in any notation. Each expression is for a list that is not empty, if one can be.
namespace dunlin::grammar {

// `item` takes an item's shape and index.
inline std::optional<std::string> item_list(Ebnf& ebnf, const Array& array, const std::string& separator,
                                            const std::function<std::string(ShapeId, size_t)>& item) {
  const int64_t named = std::min<int64_t>(std::ssize(array.first_items), array.size.max);
  std::optional<std::string> list;
  if (array.size.max > named) {
    const std::string other = ebnf.rule(item(array.other_items, named));
    list = ebnf.rule(other + ' ' + repeat(separator + ' ' + other, array.size.after(named + 1)));
  }
  for (int64_t index = named - 1; index >= 0; --index) {
    const std::string rest = list ? repeat(separator + ' ' + *list, {index + 1 < array.size.min ? 1 : 0, 1}) : "";
    list = ebnf.rule(item(array.first_items[index], index) + ' ' + rest);
  }
  return list;
}

// `named` is called for each member in order.
inline std::optional<std::string> member_list(Ebnf& ebnf, const Object& object, const std::string& separator,
                                              const std::function<std::string(const Member&)>& named,
                                              const std::function<std::string(ShapeId)>& unnamed) {
  if (object.any_key) {
    return item_list(ebnf, {.other_items = *object.any_key, .size = object.size}, separator,
                     [&](ShapeId value, size_t /*index*/) { return unnamed(value); });
  }
  std::vector<std::string> members;
  members.reserve(object.members.size());
  for (const Member& member : object.members) members.push_back(named(member));
  std::optional<std::string> list;
  bool required_follows = false;
  for (size_t index = members.size(); index-- > 0;) {
    const bool required = object.members[index].required;
    std::string body = members[index];
    if (list) body += ' ' + repeat(separator + ' ' + *list, {required_follows ? 1 : 0, 1});
    if (list && !required) body += " | " + *list;
    list = ebnf.rule(body);
    required_follows = required_follows || required;
  }
  return list;
}

}  // namespace dunlin::grammar
