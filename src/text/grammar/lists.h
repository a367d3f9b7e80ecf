#pragma once

#include <cstdlib>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "text/grammar/ebnf.h"
#include "text/grammar/shapes.h"

// The lists of items and of members, in any notation. Each expression is for a list that is not empty, if one can be.
namespace dunlin::grammar {

// XGrammar's own long repeats get slower with each copy, unlike a chain of rules.
inline std::string long_repeat(Ebnf& ebnf, const std::string& expression, Count count) {
  constexpr int64_t kLongestChain = 1024;
  if (count.copies() <= kMaxUnrolled) return repeat(expression, count);
  const std::string once = ebnf.rule(expression);
  if (count.copies() > kLongestChain) {  // counted in blocks
    const std::string block = ebnf.rule(repeat(once, {kMaxUnrolled, kMaxUnrolled}));
    const auto blocks_and = [&](Count blocks, Count rest) {
      return long_repeat(ebnf, block, blocks) + ' ' + repeat(once, rest);
    };
    const auto [least_blocks, least_rest] = std::div(count.min, kMaxUnrolled);
    const std::string least = blocks_and({least_blocks, least_blocks}, {least_rest, least_rest}) + ' ';
    if (!count.bounded()) return least + repeat(once, {});
    const auto [blocks, rest] = std::div(count.max - count.min, kMaxUnrolled);
    std::vector<std::string> more = {blocks_and({blocks, blocks}, {0, rest})};
    if (blocks > 0) more.push_back(blocks_and({0, blocks - 1}, {0, kMaxUnrolled - 1}));
    return least + one_of(more);
  }
  std::string chain = count.bounded() ? literal("") : repeat(once, {});
  for (int64_t index = count.copies() - 1; index >= 0; --index) {
    chain = ebnf.rule(fmt::format("{}{} {}", index < count.min ? "" : R"("" | )", once, chain));
  }
  return chain;
}

// `item` takes an item's shape and index.
inline std::optional<std::string> item_list(Ebnf& ebnf, const Array& array, const std::string& separator,
                                            const std::function<std::string(ShapeId, size_t)>& item) {
  const int64_t named = std::min<int64_t>(std::ssize(array.first_items), array.size.max);
  std::optional<std::string> list;
  if (array.size.max > named) {
    const std::string other = ebnf.rule(item(array.other_items, named));
    list = ebnf.rule(other + ' ' + long_repeat(ebnf, separator + ' ' + other, array.size.after(named + 1)));
  }
  for (int64_t index = named - 1; index >= 0; --index) {
    const std::string rest = list ? repeat(separator + ' ' + *list, {index + 1 < array.size.min ? 1 : 0, 1}) : "";
    list = ebnf.rule(item(array.first_items[index], index) + ' ' + rest);
  }
  return list;
}

// There is a rule for each set of members that may have come, so only a few are tracked: all of them, or else the
// required ones, and then the others may repeat. Nothing if even those are too many.
inline std::optional<std::string> unordered_list(Ebnf& ebnf, const Object& object, const std::string& separator,
                                                 const std::vector<std::string>& members) {
  constexpr size_t kMaxTracked = 8;
  std::vector<std::string> tracked, others;
  unsigned required = 0;
  for (size_t index = 0; index < members.size(); ++index) {
    const bool is_required = object.members[index].required;
    if (is_required && tracked.size() == kMaxTracked) return std::nullopt;
    if (is_required) required |= 1U << tracked.size();
    (is_required || members.size() <= kMaxTracked ? tracked : others).push_back(ebnf.rule(members[index]));
  }
  const std::string other = others.empty() ? "" : ebnf.rule(one_of(others));
  const std::string between = separator.empty() ? "" : ebnf.rule(separator);
  std::vector<std::string> after(size_t{1} << tracked.size());  // what may follow each set
  for (size_t seen = after.size(); seen-- > 0;) {
    after[seen] = ebnf.new_name();
    std::vector<std::string> next, choices;
    for (size_t index = 0; index < tracked.size(); ++index) {
      if ((seen >> index & 1) == 0) next.push_back(tracked[index] + ' ' + after[seen | size_t{1} << index]);
    }
    if (!other.empty()) next.push_back(other + ' ' + after[seen]);
    if (!next.empty()) choices.push_back(between + ' ' + one_of(next));
    if ((seen & required) == required) choices.push_back(literal(""));
    ebnf.define(after[seen], one_of(choices));
    if (seen == 0) return ebnf.rule(one_of(next));
  }
  return std::nullopt;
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
  if (object.any_order && members.size() > 1) {
    if (auto list = unordered_list(ebnf, object, separator, members)) return list;
  }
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
