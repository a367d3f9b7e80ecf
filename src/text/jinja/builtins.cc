#include "text/jinja/builtins.h"

#include <algorithm>
#include <ctime>

#include "text/jinja/print.h"

namespace dunlin::jinja {
namespace {

constexpr size_t kMaxRange = 100'000;  // as in Jinja's sandbox

Dict dict_of_arguments(const Call& call) {
  Dict dict;
  if (call.positional.size() > 1) fail("too many arguments");
  for (const Value& source : call.positional) {
    if (!source.dict()) source.reject("a mapping");
    dict = *source.dict();
  }
  for (const auto& [name, value] : call.named) dict.set(borrowed(name), value);
  return dict;
}

Value range(const Call& call) {
  const auto [first, second, third] = call.bind("start", "stop", "step");
  const Integer start = second.given ? first.value().require_integer() : 0;
  const Integer stop = (second.given ? second : first).value().require_integer(), step = third.integer_or(1);
  if (step == 0) fail("the step of a range must not be zero");
  List list;
  for (Integer i = start; step > 0 ? i < stop : i > stop; i += step) {
    if (list.items.size() == kMaxRange) fail("a range has more than {} items", kMaxRange);
    list.append(i);
  }
  return list;
}

Value strftime_now(const Call& call) {
  const std::string format(call.bind("format")[0].text());
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::string text(64 + 16 * format.size(), '\0');
  text.resize(std::strftime(text.data(), text.size(), format.c_str(), &local));
  return text;
}

constexpr Builtin kFunctions[] = {
    {"dict", [](const Call& call) -> Value { return dict_of_arguments(call); }},
    {"namespace", [](const Call& call) -> Value { return &call.namespaces->emplace_back(dict_of_arguments(call)); }},
    {"raise_exception",
     [](const Call& call) -> Value { throw Raised(std::string(to_text(call.bind("message")[0].value()).view)); }},
    {"range", range},
    {"strftime_now", strftime_now},
};

}  // namespace

const Value& Argument::value() const {
  if (!given) fail("the argument '{}' is missing", name);
  return *given;
}

int64_t Argument::integer_or(int64_t otherwise) const {
  return is_set() ? static_cast<int64_t>(std::clamp<Integer>(given->require_integer(), INT32_MIN, INT32_MAX))
                  : otherwise;
}

void Call::fill(std::span<Argument> arguments) const {
  if (positional.size() > arguments.size()) fail("too many arguments");
  for (size_t i = 0; i < positional.size(); ++i) arguments[i].given = &positional[i];
  for (const auto& [name, value] : named) {
    const auto argument = std::ranges::find(arguments, name, &Argument::name);
    if (argument == arguments.end() || argument->given) fail("the argument '{}' is unknown or given twice", name);
    argument->given = &value;
  }
}

const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &Builtin::name);
  return found == table.end() ? nullptr : &*found;
}

const Builtin* find_function(std::string_view name) { return find_builtin(kFunctions, name); }

}  // namespace dunlin::jinja
