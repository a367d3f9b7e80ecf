#include "text/grammar/sources.h"

#include <algorithm>

#include "base/error.h"
#include "text/grammar/value_rules.h"
#include "text/grammar/vocabulary.h"
#include "text/regex.h"

namespace dunlin::grammar {
namespace {

constexpr int kMaxJsonDepth = 128;
constexpr size_t kMaxEbnfBytes = 64 << 10;

const Json kAnyObject = {{"type", "object"}};
const Json kEmptyObject = {{"type", "object"}, {"properties", Json::object()}};

Json parse_source(const std::string& text) {
  if (text.size() > kMaxSchemaBytes) fail("it is longer than {} bytes", kMaxSchemaBytes);
  const auto limit_depth = [](int depth, Json::parse_event_t, const Json&) {
    if (depth > kMaxJsonDepth) fail("it nests more than {} deep", kMaxJsonDepth);
    return true;
  };
  Json source = Json::parse(text, limit_depth, /*allow_exceptions=*/false);
  if (source.is_discarded()) fail("it is not valid JSON");
  return source;
}

// Within a structural tag, whose parts have no known ends.
std::string regex_grammar(const std::string& regex) {
  Ebnf ebnf;
  return ebnf.finish(ebnf.matching(regex));
}

GrammarSource whole_regex_source(const std::string& regex) {
  const Pattern pattern = Pattern::parse(regex).with_last_run_counted();
  Ebnf ebnf;
  // Otherwise XGrammar tries each token that runs past a match.
  const std::string nothing_follows = " (= " + literal(std::string(1, kLengthSign)) + ')';
  return {ebnf.finish(ebnf.matching(pattern, regex_class, "", nothing_follows)), {Quoting::kWhole, {pattern.length}}};
}

// XGrammar's macro for regexes would get round the limits on patterns.
std::string checked_ebnf(const std::string& text) {
  if (text.size() > kMaxEbnfBytes) fail("it is longer than {} bytes", kMaxEbnfBytes);
  static const Regex macro = Regex::from_pcre(R"(\bRegex(\s|#[^\n]*+)*+\()");
  if (Regex::Searcher(macro).find(text, 0)) fail("the macro `Regex` is not supported");
  return text;
}

GrammarSource json_source(const Json& schema) {
  Ebnf ebnf;
  std::string text = ebnf.finish(write_json(ebnf, read_shapes(schema, Enforcement::kExact)));
  return {std::move(text), {Quoting::kJson, ebnf.counted_lengths()}};
}

// The first form of structural tags, which had only JSON between triggered tags.
Json format_of_structures(const Json& tag) {
  Json tags = Json::array();
  for (const Json& structure : tag.at("structures")) {
    const Json content = {{"type", "json_schema"}, {"json_schema", structure.at("schema")}};
    tags.push_back(
        {{"type", "tag"}, {"begin", structure.at("begin")}, {"content", content}, {"end", structure.at("end")}});
  }
  return {{"type", "triggered_tags"}, {"triggers", tag.at("triggers")}, {"tags", tags}};
}

// XGrammar passes over many keywords in silence, so plain JSON and regexes get our grammars, and other styles of
// JSON our check.
void replace_sources(Json& format, Ebnf& all_parts) {
  if (format.is_object() && format.contains("json_schema")) {
    const GrammarSource source = json_source(format["json_schema"]);
    for (const Count length : source.lengths.all) all_parts.counted(length);
    const bool is_plain = format.size() == (format.contains("style") && format["style"] == "json" ? 3 : 2);
    if (is_plain && format["type"] == "json_schema") format = {{"type", "grammar"}, {"grammar", source.text}};
  } else if (format.is_object() && format.contains("pattern")) {
    if (format.size() > 2) fail("a `regex` takes only a `pattern`");
    format = {{"type", "grammar"}, {"grammar", regex_grammar(format["pattern"])}};
  } else if (format.is_object() && format.contains("grammar")) {
    checked_ebnf(format["grammar"]);
  } else if (format.is_structured()) {
    for (Json& part : format) replace_sources(part, all_parts);
  }
}

GrammarSource structural_tag(const std::string& text) {
  try {
    const Json tag = parse_source(text);
    Json format = tag.contains("structures") ? format_of_structures(tag) : tag.at("format");
    Ebnf all_parts;
    replace_sources(format, all_parts);
    std::string source = Json{{"type", "structural_tag"}, {"format", format}}.dump();
    if (source.size() > kMaxGrammarBytes) fail("its grammar is longer than {} bytes", kMaxGrammarBytes);
    return {std::move(source), {Quoting::kJson, all_parts.counted_lengths()}, GrammarSource::Notation::kStructuralTag};
  } catch (const Json::exception&) {
    fail("it needs a `format`, or else `triggers` and `structures` that each have `begin`, `schema` and `end`");
  }
}

std::string write_arguments(Ebnf& ebnf, const Json& schema, Markup markup, Enforcement enforcement) {
  std::vector<Shape> shapes = read_shapes(schema, enforcement);
  // Arguments are an object, even if the schema does not say so.
  std::erase_if(shapes[kRootShape], [](const Form& form) { return !std::holds_alternative<Object>(form); });
  if (shapes[kRootShape].empty()) fail("its parameters are not an object");
  return markup == Markup::kMiniMaxM3 ? write_m3_arguments(ebnf, shapes, schema, enforcement)
                                      : write_json(ebnf, shapes);
}

bool has_grammar(const Json& schema, Markup markup, Enforcement enforcement) {
  try {
    Ebnf trial;
    write_arguments(trial, schema, markup, enforcement);
    return true;
  } catch (const Error&) {
    return false;
  }
}

class CallWriter {
 public:
  CallWriter(Ebnf& ebnf, Markup markup, Enforcement lenient) : ebnf_(ebnf), markup_(markup), lenient_(lenient) {}

  // Without the parts that all calls share.
  std::string write(const Tool& tool) {
    const auto is_markup = [](char byte) { return static_cast<uint8_t>(byte) < ' ' || byte == '>'; };
    if (tool.name.empty() || std::ranges::any_of(tool.name, is_markup)) fail("its name cannot be written in a call");
    const bool is_m3 = markup_ == Markup::kMiniMaxM3;
    return literal(is_m3 ? '"' + tool.name + "\">" : Json(tool.name).dump() + ", \"arguments\": ") + ' ' +
           arguments(tool);
  }

 private:
  std::string arguments(const Tool& tool) {
    const Json& schema = tool.parameters.is_null() ? kEmptyObject : tool.parameters;
    if (tool.strict.value_or(false)) return write_arguments(ebnf_, schema, markup_, Enforcement::kExact);
    for (const Enforcement enforcement :
         {Enforcement::kBestEffort, Enforcement::kWithoutPatterns, Enforcement::kInOrder}) {
      if (enforcement >= lenient_ && has_grammar(schema, markup_, enforcement)) {
        return write_arguments(ebnf_, schema, markup_, enforcement);
      }
    }
    if (any_arguments_.empty()) any_arguments_ = write_arguments(ebnf_, kAnyObject, markup_, Enforcement::kExact);
    return any_arguments_;
  }

  Ebnf& ebnf_;
  Markup markup_;
  Enforcement lenient_;
  std::string any_arguments_;
};

}  // namespace

GrammarSource content_source(const ContentFormat& format) {
  using enum ContentFormat::Kind;
  if (format.kind == kJsonObject) return json_source(kAnyObject);
  if (format.kind == kJsonSchema) return json_source(parse_source(format.source));
  if (format.kind == kStructuralTag) return structural_tag(format.source);
  if (format.kind == kEbnf) return {checked_ebnf(format.source)};
  if (format.kind == kRegex) return whole_regex_source(format.source);
  std::vector<std::string> choices;
  choices.reserve(format.choices.size());
  for (const std::string& choice : format.choices) choices.push_back(literal(choice));
  Ebnf ebnf;
  return {ebnf.finish(ebnf.rule(one_of(choices)))};
}

GrammarSource calls_source(const ReplyRules& rules, const ReplySyntax& syntax, Enforcement lenient) {
  Ebnf ebnf;
  CallWriter writer(ebnf, syntax.calls, rules.tool_choice == ToolChoice::kRequired ? lenient : Enforcement::kNone);
  std::vector<std::string> calls;
  for (const Tool& tool : *syntax.tools) {
    if (rules.only_tool && tool.name != *rules.only_tool) continue;
    try {
      calls.push_back(writer.write(tool));
    } catch (const Error& error) {
      fail("tool `{:.200}`: {}", tool.name, error.what());
    }
  }
  if (calls.empty()) fail("none is called `{:.200}`", rules.only_tool.value_or(""));

  const auto marked = [](const char* text) { return literal(kCallSign + std::string(text)); };
  const Count more{0, rules.parallel_calls ? Count::kUnbounded : 0};
  if (syntax.calls == Markup::kQwen3) {
    const std::string call =
        ebnf.rule(marked("\n{\"name\": ") + ' ' + one_of(calls) + ' ' + literal("}\n</tool_call>"));
    return {ebnf.finish(call + ' ' + repeat(literal("\n") + ' ' + call, more)),
            {Quoting::kJson, ebnf.counted_lengths()}};
  }
  const std::string call = ebnf.rule(marked("<invoke name=") + ' ' + one_of(calls) + ' ' + literal("</invoke>\n"));
  return {ebnf.finish(marked("<tool_call>\n") + ' ' + call + ' ' + repeat(call, more) + ' ' + marked("</tool_call>")),
          {Quoting::kM3, ebnf.counted_lengths()}};
}

}  // namespace dunlin::grammar
