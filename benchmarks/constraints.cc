// constraints FOLDER: times grammars on the M3 tokenizer in FOLDER, in CPU time.
#include <algorithm>
#include <ctime>
#include <numeric>

#include "base/error.h"
#include "base/json.h"
#include "text/constraint_compiler.h"

namespace dunlin {
namespace {

constexpr int kReplies = 20;

constexpr const char* kReview = R"({"type": "object", "required": ["summary", "findings"], "properties": {
  "summary": {"type": "string"},
  "findings": {"type": "array", "items": {"type": "object", "required": ["file", "line", "severity", "note"], "properties": {
    "file": {"type": "string"}, "line": {"type": "integer", "minimum": 1}, "severity": {"enum": ["low", "medium", "high"]},
    "confidence": {"type": "number", "minimum": 0, "maximum": 1}, "note": {"type": "string"}}}}}})";

constexpr const char* kContact = R"({"type": "object", "properties": {
  "id": {"type": "string", "format": "uuid"}, "email": {"type": "string", "format": "email"},
  "seen": {"type": "string", "format": "date-time"}, "login": {"type": "string", "pattern": "^[a-z0-9_]{3,32}$"},
  "about": {"type": "string", "maxLength": 500}}})";

constexpr const char* kWrite = R"({"type": "object", "required": ["path", "content"], "properties": {
  "path": {"type": "string"}, "content": {"type": "string"}, "append": {"type": "boolean"}}})";

Json review() {
  const Json finding = {{"file", "src/engine/scheduler.cc"},
                        {"line", 142},
                        {"severity", "medium"},
                        {"confidence", 0.75},
                        {"note", "The loop frees a page that the \"newest\" sequence may still read."}};
  return {{"summary", "Two races and a leak, all in the paths that preempt a sequence."},
          {"findings", {finding, finding, finding}}};
}

Json contact() {
  return {{"id", "3f2b8c1e-9d4a-4b7e-8a21-6c5d0e9f1a2b"},
          {"email", "ada.lovelace@example.org"},
          {"seen", "2026-03-14T09:26:53Z"},
          {"login", "ada_1815"},
          {"about", "Writes notes on engines, and likes to say that they weave algebraic patterns."}};
}

Json file() {
  std::string code;
  for (int i = 0; i < 8; ++i)
    code += fmt::format("def part_{}(rows):\n    return [row[\"size\"] for row in rows if row]\n\n", i);
  return {{"path", "tools/parts.py"}, {"content", code}};
}

std::string elements(const Json& value) {
  if (!value.is_structured()) return value.is_string() ? value.get<std::string>() : value.dump();
  std::string text;
  for (const auto& [key, member] : value.items()) {
    text += fmt::format("{0}<{1}>{2}{0}</{1}>", kM3Marker, value.is_array() ? "item" : key, elements(member));
  }
  return text;
}

std::string call(std::string_view name, const Json& arguments) {
  return fmt::format("{0}<tool_call>\n{0}<invoke name=\"{1}\">{2}{0}</invoke>\n{0}</tool_call>", kM3Marker, name,
                     elements(arguments));
}

template <class Work>
double seconds(Work work) {
  const std::clock_t start = std::clock();
  work();
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

class Bench {
 public:
  explicit Bench(const char* folder)
      : tokenizer_(Tokenizer::load(folder)), compiler_(tokenizer_, tokenizer_.vocab_size()) {}

  void run(std::string_view name, const ReplyRules& rules, const std::vector<Tool>& tools,
           const std::string& reply) const {
    const ReplySyntax syntax{Markup::kMiniMaxM3, Markup::kMiniMaxM3, ReplyStart::kOpen,
                             std::make_shared<const std::vector<Tool>>(tools)};
    const TokenId end = tokenizer_.eos_token().value();
    ConstraintFactory make;
    const auto compile = [&] { make = compiler_.compile(rules, syntax, {end}); };
    const double first = seconds(compile), again = seconds(compile);

    std::vector<TokenId> tokens = tokenizer_.encode(reply, false);
    tokens.push_back(end);
    std::vector<uint32_t> mask((tokenizer_.vocab_size() + 31) / 32);
    std::vector<double> times(tokens.size());
    for (int round = 0; round < kReplies; ++round) {
      const std::unique_ptr<TokenConstraint> constraint = make();
      for (size_t i = 0; i < tokens.size(); ++i) {
        times[i] += 1e6 / kReplies * seconds([&] {
                      if (constraint->restrict_next(mask) && (mask[tokens[i] / 32] >> (tokens[i] % 32) & 1) == 0)
                        fail("{}: token {} is banned", name, i);
                      constraint->accept(tokens[i]);
                    });
      }
    }
    fmt::print("| {} | {:.0f} | {:.0f} | {:.0f} | {:.1f} |\n", name,
               std::reduce(times.begin(), times.end()) / times.size(), std::ranges::max(times), first * 1e3,
               again * 1e3);
  }

 private:
  Tokenizer tokenizer_;
  ConstraintCompiler compiler_;
};

void run_all(const Bench& bench) {
  using enum ContentFormat::Kind;
  fmt::print(
      "| Rules | Mean µs a token | Slowest token, µs | First compile, ms | Again, ms |\n|---|---|---|---|---|\n");
  bench.run("`json_object`, with the set-up for content", {{kJsonObject}}, {}, review().dump(2));
  bench.run("a review's schema, compact", {{kJsonSchema, kReview}}, {}, review().dump());
  bench.run("the same, indented", {{kJsonSchema, kReview}}, {}, review().dump(2));
  bench.run("formats, a pattern and `maxLength`", {{kJsonSchema, kContact}}, {}, contact().dump(2));

  const std::string sentence = contact()["about"];
  const auto string = [&](const char* keywords, const std::string& text) {
    bench.run(fmt::format("a string with `{}`", keywords),
              {{kJsonSchema, fmt::format(R"({{"type": "string", {}}})", keywords)}}, {}, Json(text).dump());
  };
  std::string lines;
  for (int i = 0; i < 40; ++i) lines += sentence + "\n";
  string(R"("maxLength": 500)", sentence);
  string(R"("maxLength": 100000)", lines);
  string(R"("minLength": 2, "maxLength": 5)", "a\"b\"");
  string(R"("pattern": "^[A-Z]", "maxLength": 200)", sentence);
  string(R"("pattern": "\\S")", sentence);
  string(R"("format": "uri", "maxLength": 2083)", "https://example.org/notes/on%20engines?page=2#patterns");
  for (const char* regex : {".{1,200}", "[A-Za-z ,.]{1,200}"}) {
    bench.run(fmt::format("the regex `{}`", regex), {{kRegex, regex}}, {}, sentence);
  }
  bench.run("the `grammar` `[A-Za-z ,.]+`", {{kEbnf, "root ::= [A-Za-z ,.]+"}}, {}, sentence);
  for (const int most : {1000, 100'000}) {
    bench.run(fmt::format("500 strings with `\"maxItems\": {}`", most),
              {{kJsonSchema, Json{{"items", {{"type", "string"}}}, {"maxItems", most}}.dump()}}, {},
              Json(std::vector<std::string>(500, "two words")).dump());
  }

  const ReplyRules forced{.tool_choice = ToolChoice::kRequired};
  bench.run("a forced file write, with the set-up for calls", forced, {{"write", {}, Json::parse(kWrite)}},
            call("write", file()));
  bench.run("a forced call with formats", forced, {{"add", {}, Json::parse(kContact)}}, call("add", contact()));
  Json wide = Json::parse(R"({"properties": {"about": {"type": "string", "pattern": "^[A-Z].{0,200}$"}}})");
  for (int i = 0; i < 7; ++i) wide["properties"][fmt::format("option_{}", i)] = {{"type", "string"}};
  bench.run("a forced call with 8 members in any order, and a long pattern", forced, {{"add", {}, wide}},
            call("add", {{"option_5", "on"}, {"about", sentence}, {"option_1", "off"}}));
  std::vector<Tool> tools = {{"free", {}, Json::parse(kReview)}};
  for (int i = 0; i < 30; ++i) {
    tools.push_back({fmt::format("tool_{}", i), {}, Json::parse(kReview), true});
    tools.back().parameters["properties"][fmt::format("option_{}", i)] = {{"type", "string"}};
  }
  bench.run("one of 30 strict tools", {}, tools, call("tool_7", review()));
  bench.run("a tool beside them that is not strict", {}, tools, call("free", review()));
  bench.run("reasoning before them", {}, tools,
            "<mm:think>" + file()["content"].get<std::string>() + "</mm:think>Done.");
}

}  // namespace
}  // namespace dunlin

int main(int count, char** arguments) {
  try {
    if (count != 2) dunlin::fail("usage: constraints FOLDER, where FOLDER has MiniMax-M3's tokenizer");
    dunlin::run_all(dunlin::Bench(arguments[1]));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
