#include <fmt/format.h>

#include <map>

#include "base/json.h"
#include "text/grammar/lists.h"
#include "text/grammar/value_rules.h"

namespace dunlin::grammar {
namespace {

const CharSet kEscaped = {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}};

// What may follow a string.
constexpr const char* kSequel = R"( (= [,:}\] \n]))";

// The letters that, after a backslash, stand for one of `chars`.
CharSet escape_letters(const CharSet& chars) {
  constexpr std::u32string_view kMeanings = U"\"\\\b\f\n\r\t", kLetters = U"\"\\bfnrt";
  std::u32string letters;
  for (size_t i = 0; i < kMeanings.size(); ++i) {
    if (chars.contains(kMeanings[i])) letters += kLetters[i];
  }
  return CharSet::of(letters);
}

std::string spell(const CharSet& chars) {
  const CharSet plain = chars - kEscaped, letters = escape_letters(chars);
  if (letters.empty()) return regex_class(plain);
  return fmt::format(R"(({}\\{}))", plain.empty() ? "" : regex_class(plain) + '|', regex_class(letters));
}

bool is_plain_run(const Pattern& pattern) { return pattern.is_run() && !(pattern.chars - kEscaped).empty(); }

// XGrammar itself can count a run that has no escapes.
Pattern prepared(const Pattern& pattern) {
  if (!is_plain_run(pattern)) return pattern.with_last_run_counted();
  return escape_letters(pattern.chars).empty() ? pattern : pattern.with_last_run_counted(0);
}

class JsonWriter {
 public:
  JsonWriter(Ebnf& ebnf, const std::vector<Shape>& shapes) : ebnf_(ebnf), shapes_(shapes) {
    for (const Shape& shape : shapes) {
      for (const Form& form : shape) {
        const auto* pattern = std::get_if<Pattern>(&form);
        counts_ = counts_ || (pattern && prepared(*pattern).length != Count{});
      }
    }
  }

  std::string write() {
    std::string root = value(kRootShape);
    while (!unwritten_.empty()) {
      const ShapeId id = unwritten_.back();
      unwritten_.pop_back();
      std::vector<std::string> forms;
      for (const Form& form : shapes_[id])
        forms.push_back(std::visit([&](const auto& it) { return text_of(it); }, form));
      ebnf_.define(names_[id], one_of(forms));
    }
    return root;
  }

 private:
  std::string value(ShapeId id) {
    const auto [known, is_new] = names_.try_emplace(id);
    if (is_new) {
      known->second = ebnf_.new_name();
      unwritten_.push_back(id);
    }
    return known->second;
  }

  // White space is bounded, so that a model cannot loop on it. What a rule says of its sequel only spares XGrammar from
  // trying most tokens at each step.
  std::string indent() {
    return ebnf_.rule(R"ebnf(Regex("( |\\n[ \\t]{0,40}){0,1}") (= )ebnf" + value_start("}\\]") + ')');
  }
  std::string colon() { return ebnf_.rule(R"(":" | ": " (= )" + value_start("") + ')'); }
  std::string comma() { return "\",\" " + indent(); }

  std::string value_start(const std::string& others) {
    return ebnf_.rule(R"(["{[0-9\-)" + others + R"(] | "true" | "false" | "null")");
  }

  std::string bracketed(const char* open, const std::optional<std::string>& list, Count size, const char* close) {
    std::vector<std::string> choices;
    if (list) choices.push_back(fmt::format("{0} {1} {2} {1} {3}", literal(open), indent(), *list, literal(close)));
    if (size.min == 0) choices.push_back(literal(std::string(open) + close));
    return one_of(choices);
  }

  std::string text_of(const Constant& constant) { return literal(constant.value->dump()); }
  std::string text_of(const Number& number) { return ebnf_.matching(number.regex); }

  std::string text_of(const Array& array) {
    return bracketed("[", item_list(ebnf_, array, comma(), [&](ShapeId id, size_t) { return value(id); }), array.size,
                     "]");
  }

  std::string text_of(const Object& object) {
    const auto member = [&](const std::string& key, ShapeId id) { return key + ' ' + colon() + ' ' + value(id); };
    const auto named = [&](const Member& it) { return member(literal(Json(it.key).dump()), it.value); };
    const auto unnamed = [&](ShapeId id) { return member(text_of(Pattern{}), id); };
    return bracketed("{", member_list(ebnf_, object, comma(), named, unnamed), object.size, "}");
  }

  std::string text_of(const Pattern& given) {
    const Pattern pattern = prepared(given);
    // Free strings have a sign too, so that the counter knows their quotes for closing ones.
    return R"("\"" )" + (counts_ ? ebnf_.counted(pattern.length) + ' ' : "") +
           (is_plain_run(pattern) ? run(pattern.chars, pattern.repeats)
                                  : ebnf_.matching(pattern, spell, "\"", kSequel));
  }

  // The characters of a string, and its closing quote.
  std::string run(const CharSet& chars, Count length) {
    const std::string plain = char_class(chars - kEscaped);
    if (length.bounded() || length.min > 1) return ebnf_.rule(repeat(plain, length) + R"( "\"")");
    const bool is_free = chars == CharSet::all();
    const CharSet letters = escape_letters(chars) | CharSet::of(is_free ? U"/" : U"");
    const auto then = [&](const std::string& rest) {
      std::string choices = plain + ' ' + rest;
      if (!letters.empty()) choices += fmt::format(R"( | "\\" {} {})", char_class(letters), rest);
      if (is_free) choices += fmt::format(R"( | "\\u" {} {})", character_code(), rest);
      return choices + kSequel;
    };
    const std::string rest = ebnf_.rule(R"("\"" | )" + then("@"));
    return length.min == 0 ? rest : ebnf_.rule(then(rest));
  }

  // Surrogates come only in pairs.
  std::string character_code() {
    return ebnf_.matching(fmt::format(
        "[0-9a-cefA-CEF]{0}{{3}}|[dD][0-7]{0}{{2}}|[dD][89abAB]{0}{{2}}\\\\u[dD][c-fC-F]{0}{{2}}", "[0-9a-fA-F]"));
  }

  Ebnf& ebnf_;
  const std::vector<Shape>& shapes_;
  std::map<ShapeId, std::string> names_;
  std::vector<ShapeId> unwritten_;
  bool counts_ = false;  // some string needs a LengthCounter
};

}  // namespace

std::string write_json(Ebnf& ebnf, const std::vector<Shape>& shapes) { return JsonWriter(ebnf, shapes).write(); }

}  // namespace dunlin::grammar
