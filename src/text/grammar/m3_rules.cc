// M3 writes values without their types, so each form is checked against what the parser will make of it.
#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/json.h"
#include "text/grammar/lists.h"
#include "text/grammar/value_rules.h"
#include "text/grammar/vocabulary.h"
#include "text/reply/block_reader.h"
#include "text/reply/m3_value.h"
#include "text/reply_syntax.h"

namespace dunlin::grammar {
namespace {

const CharSet kSigns = {{kCallSign, kCallSign}, {kLengthSign, kLengthSign}};
const std::string kMarker = literal(std::string(1, kCallSign));

// A value of `shape`, which the parser reads by `view`. Below a union, that holds the other branches' schemas too.
struct Place {
  ShapeId shape;
  reply::Schema view;
  auto operator<=>(const Place&) const = default;
};

Json parsed(const std::string& text, const reply::Schema& view) {
  std::vector<ReplyDelta> deltas;
  reply::DeltaSink sink(deltas);
  sink.start_call("f");
  reply::M3Value value(reply::kMaxArgumentDepth);
  value.push(text, view, sink);
  value.close(view, sink);
  std::string json;
  for (const ReplyDelta& delta : deltas) json += delta.kind == ReplyDelta::Kind::kArguments ? delta.text : "";
  return Json::parse(json, nullptr, false);
}

// Whether the form is this constant, or has every value of its type.
bool covers(const Form& form, const Json& value) {
  if (const auto* constant = std::get_if<Constant>(&form)) return *constant->value == value;
  if (const auto* pattern = std::get_if<Pattern>(&form)) return value.is_string() && pattern->is_any_text();
  if (const auto* number = std::get_if<Number>(&form)) {
    return !number->bounded && (number->integer ? value.is_number_integer() : value.is_number());
  }
  if (const auto* array = std::get_if<Array>(&form)) {
    return value.is_array() && array->first_items.empty() && array->other_items == kAnyShape && array->size == Count{};
  }
  const auto& object = std::get<Object>(form);
  return value.is_object() && object.any_key == kAnyShape && object.size == Count{};
}

bool is_writable(std::string_view text) {
  return text.find(kM3Marker) == std::string_view::npos &&
         text.find_first_of(std::string{kCallSign, kLengthSign}) == std::string_view::npos;
}

class M3Writer {
 public:
  M3Writer(Ebnf& ebnf, const std::vector<Shape>& shapes, Enforcement enforcement)
      : ebnf_(ebnf), shapes_(shapes), enforcement_(enforcement) {}

  std::string write(const Json& schema) {
    const reply::Schema view = index_.root(schema);
    std::vector<std::string> arguments;
    for (const Form& form : shapes_[kRootShape]) {
      const auto& object = std::get<Object>(form);
      if (const auto list = members(object, view)) arguments.push_back(*list + ' ' + kMarker);
      if (object.size.min == 0) arguments.push_back(kMarker);
    }
    while (!unwritten_.empty()) {
      const auto& [place, name] = *unwritten_.back();
      unwritten_.pop_back();
      std::vector<std::string> choices;
      for (const Form& form : shapes_[place.shape]) std::visit([&](const auto& it) { add(it, place, choices); }, form);
      ebnf_.define(name, one_of(choices));
    }
    return one_of(arguments);
  }

 private:
  // The text or children of an element, and the marker of its closing tag.
  std::string value(Place place) {
    const auto [known, is_new] = names_.try_emplace(std::move(place));
    if (is_new) {
      known->second = ebnf_.new_name();
      unwritten_.push_back(&*known);
    }
    return known->second;
  }

  std::string element(const std::string& key, Place place) {
    if (!is_writable(key) || key.find('>') != std::string::npos || key.starts_with('/') ||
        key.starts_with("invoke name=")) {
      fail("M3 cannot write the key {:.200}", Json(key).dump());
    }
    return literal(kCallSign + ('<' + key + '>')) + ' ' + value(std::move(place)) + ' ' + literal("</" + key + '>');
  }

  std::optional<std::string> members(const Object& object, reply::Schema view) {
    const auto named = [&](const Member& member) {
      std::string text = element(member.key, {member.value, index_.member(view, member.key)});
      const Shape& shape = shapes_[member.value];
      const auto* tag = member.required && shape.size() == 1 ? std::get_if<Constant>(&shape[0]) : nullptr;
      if (tag && tag->value->is_string()) index_.narrow(view, member.key, tag->value->get<std::string>());
      return text;
    };
    const auto unnamed = [&](ShapeId shape) {
      const CharSet chars = ~(CharSet{{0, 0x1F}} | CharSet::of(U"<>\"="));
      const std::string rest = ebnf_.rule(R"(">" | )" + char_class(chars) + " @");
      const std::string key = ebnf_.rule(char_class(chars - CharSet::of(U"/")) + ' ' + rest);
      return fmt::format(R"({} "<" {} {} "</" {})", kMarker, key, value({shape, index_.member(view, "")}), key);
    };
    return member_list(ebnf_, object, "", named, unnamed);
  }

  // Whether the parser makes of `text` either what is `meant`, or another value that is surely valid.
  bool is_safe(const std::string& text, const Json& meant, const Place& place) const {
    const Json value = parsed(text, place.view);
    return value == meant ||
           std::ranges::any_of(shapes_[place.shape], [&](const Form& form) { return covers(form, value); });
  }

  void report_ambiguity() const {
    cannot_enforce(enforcement_, "anyOf", "for these types in M3's calls, which do not mark a value's type");
  }

  void add(const Constant& constant, const Place& place, std::vector<std::string>& choices) {
    const std::string text = constant.value->is_string() ? constant.value->get<std::string>() : constant.value->dump();
    if (!is_writable(text)) fail("M3 cannot write the value {:.200}", constant.value->dump());
    if (!is_safe(text, *constant.value, place)) report_ambiguity();
    choices.push_back(literal(text + kCallSign));
  }

  void add(const Number& number, const Place& place, std::vector<std::string>& choices) {
    if (!is_safe("1", 1, place) || (!number.integer && !is_safe("1.5", 1.5, place))) report_ambiguity();
    choices.push_back(ebnf_.matching(number.regex) + ' ' + kMarker);
  }

  void add(const Pattern& pattern, const Place& place, std::vector<std::string>& choices) {
    const auto misread = [&](std::initializer_list<const char*> samples) {
      return std::ranges::any_of(samples, [&](const char* text) { return !is_safe(text, text, place); });
    };
    CharSet misleading;  // as a first character
    if (misread({"1", "1.5"})) misleading = CharSet::of(U"-0123456789");
    if (misread({"[1]"})) misleading = misleading | CharSet::of(U"[");
    if (misread({R"({"a":1})"})) misleading = misleading | CharSet::of(U"{");
    if (misread({R"("a")"})) misleading = misleading | CharSet::of(U"\"");
    if (misread({"true", "false", "null"})) report_ambiguity();
    if (!misleading.empty()) misleading = misleading | CharSet::of(U" \t\n\r\f\v");

    const CharSet chars = pattern.chars - kSigns;
    if (!pattern.is_run()) {
      if (!misleading.empty()) report_ambiguity();
      const auto spell = [](const CharSet& set) { return regex_class(set - kSigns); };
      const Pattern counted = pattern.with_last_run_counted();
      const std::string sign = counted.length == Count{} ? "" : ebnf_.counted(counted.length) + ' ';
      choices.push_back(sign + ebnf_.matching(counted, spell, regex_class({{kCallSign, kCallSign}})));
    } else if (misleading.empty() && pattern.repeats != Count{.min = 1}) {
      choices.push_back(run(chars, pattern.repeats));
    } else {
      if (pattern.repeats.min == 0 && !misread({""})) choices.push_back(kMarker);
      if (pattern.repeats.max == 0) return;
      choices.push_back(ebnf_.rule(char_class(chars - misleading) + ' ' + run(chars, pattern.repeats.after(1))));
    }
  }

  std::string run(const CharSet& chars, Count length) {
    if (length == Count{}) return ebnf_.rule(kMarker + " | " + char_class(chars) + " @");
    return ebnf_.rule(repeat(char_class(chars), length) + ' ' + kMarker);
  }

  void add(const Array& array, const Place& place, std::vector<std::string>& choices) {
    const auto item = [&](ShapeId shape, size_t index) {
      return element("item", {shape, index_.item(place.view, index)});
    };
    if (const auto list = item_list(ebnf_, array, "", item)) choices.push_back(*list + ' ' + kMarker);
    if (array.size.min == 0) add_empty(Json::array(), place, choices);
  }

  void add(const Object& object, const Place& place, std::vector<std::string>& choices) {
    if (const auto list = members(object, place.view)) choices.push_back(*list + ' ' + kMarker);
    if (object.size.min == 0) add_empty(Json::object(), place, choices);
  }

  void add_empty(const Json& empty, const Place& place, std::vector<std::string>& choices) const {
    for (const std::string& text : {std::string(), empty.dump()}) {
      if (is_safe(text, empty, place)) return choices.push_back(literal(text + kCallSign));
    }
  }

  Ebnf& ebnf_;
  const std::vector<Shape>& shapes_;
  Enforcement enforcement_;
  reply::SchemaIndex index_;
  std::map<Place, std::string> names_;
  std::vector<const std::pair<const Place, std::string>*> unwritten_;
};

}  // namespace

std::string write_m3_arguments(Ebnf& ebnf, const std::vector<Shape>& shapes, const Json& schema,
                               Enforcement enforcement) {
  return M3Writer(ebnf, shapes, enforcement).write(schema);
}

}  // namespace dunlin::grammar
