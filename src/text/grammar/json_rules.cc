#include <fmt/format.h>

#include <map>

#include "base/json.h"
#include "text/grammar/lists.h"
#include "text/grammar/value_rules.h"

namespace dunlin::grammar {
namespace {

const CharSet kEscaped = {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}};

// The shortest limit on the text between two escapes that is worth a rule.
constexpr int64_t kShortestRun = 3;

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

class JsonWriter {
 public:
  JsonWriter(Ebnf& ebnf, const std::vector<Shape>& shapes) : ebnf_(ebnf), shapes_(shapes) {}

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

  std::string text_of(const Pattern& pattern) {
    const bool counted = pattern.is_run() && !(pattern.chars - kEscaped).empty();
    return R"("\"" )" + (counted ? run(pattern.chars, pattern.repeats) : ebnf_.matching(pattern, spell) + R"( "\"")");
  }

  // A backslash and what follows it, if any of `chars` needs one.
  std::optional<std::string> escape(const CharSet& chars) {
    const CharSet letters = escape_letters(chars);
    if (letters.empty()) return std::nullopt;
    if (chars != CharSet::all()) return R"("\\" )" + char_class(letters);
    // Surrogates come only in pairs.
    const std::string code = fmt::format(
        "u([0-9a-cefA-CEF]{0}{{3}}|[dD][0-7]{0}{{2}}|[dD][89abAB]{0}{{2}}\\\\u[dD][c-fC-F]{0}{{2}})", "[0-9a-fA-F]");
    return R"("\\" )" + ebnf_.matching(regex_class(letters | CharSet::of(U"/")) + '|' + code);
  }

  // The characters of a string, and its closing quote.
  std::string run(const CharSet& chars, Count length) {
    const std::string plain = char_class(chars - kEscaped);
    const std::optional<std::string> escaped = escape(chars);
    if (!length.bounded() && length.min <= 1) {
      const auto then = [&](const std::string& rest) {
        return plain + ' ' + rest + (escaped ? " | " + *escaped + ' ' + rest : "");
      };
      const std::string sequel = R"( (= [,:}\] \n]))";
      const std::string rest = ebnf_.rule(R"("\"" | )" + then("@") + sequel);
      return length.min == 0 ? rest : ebnf_.rule(then(rest) + sequel);
    }
    // Only runs of plain characters are counted cheaply. So a string with escapes shares its length among its runs in
    // one of several ways: a few long runs, or many short ones.
    std::vector<std::string> choices = {repeat(plain, length) + R"( "\"")"};
    for (int64_t runs = 2; escaped; runs *= 2) {
      const Count each{0, length.bounded() ? (length.max + 1) / runs - 1 : length.max};
      const Count last = each & length.after(1);
      if (!last.possible() || (runs > 2 && each.max < kShortestRun)) break;
      const std::string run_and_escape = ebnf_.rule(repeat(plain, each) + ' ' + *escaped);
      const Count escapes{1, length.bounded() ? runs - 1 : Count::kUnbounded};
      choices.push_back(repeat(run_and_escape, escapes) + ' ' + repeat(plain, last) + R"( "\"")");
      if (!length.bounded()) break;
    }
    return ebnf_.rule(one_of(choices));
  }

  Ebnf& ebnf_;
  const std::vector<Shape>& shapes_;
  std::map<ShapeId, std::string> names_;
  std::vector<ShapeId> unwritten_;
};

}  // namespace

std::string write_json(Ebnf& ebnf, const std::vector<Shape>& shapes) { return JsonWriter(ebnf, shapes).write(); }

}  // namespace dunlin::grammar
