// What is allowed, and when. tests/e2e/test_constraints.py validates random replies against their schemas.
#include <thread>

#include "text/model_folder.h"
#include "text/random_reply.h"

namespace dunlin {
namespace {

using enum ContentFormat::Kind;
using testing::AnyOf;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::MatchesRegex;

constexpr ReplyStart kStarts[] = {ReplyStart::kOpen, ReplyStart::kReasoning, ReplyStart::kContent};

class Constraints : public testing::Test {
 protected:
  ConstraintFactory compile() const { return compiler->compile(rules, syntax, {*tokenizer.added_token("<|end|>")}); }

  // Whether a reply may start with these pieces, each tokenized by itself.
  bool starts(const std::vector<std::string>& pieces) const {
    const std::unique_ptr<TokenConstraint> constraint = compile()();
    for (const std::string& piece : pieces) {
      for (const TokenId token : tokenizer.encode(with_markers(piece), false)) {
        if (!std::ranges::binary_search(allowed_tokens(*constraint, tokenizer.vocab_size()), token)) return false;
        constraint->accept(token);
      }
    }
    return true;
  }

  bool allows(const std::string& reply) const { return starts({reply, "<|end|>"}); }

  std::vector<ParsedReply> random_replies(int count = 30) const {
    std::mt19937 random(1);
    std::vector<ParsedReply> replies;
    const ConstraintFactory make = compile();
    for (int i = 0; i < count; ++i) {
      if (const auto reply = random_reply(tokenizer, *make(), syntax, random)) replies.push_back(*reply);
    }
    EXPECT_GT(replies.size(), count / 2);
    return replies;
  }

  void use_tools(const std::vector<Tool>& tools) { syntax.tools = std::make_shared<const std::vector<Tool>>(tools); }

  void use_bytes() {
    tokenizer = Tokenizer::bytes();
    compiler.emplace(tokenizer, tokenizer.vocab_size());
  }

  static std::string block(const std::string& invokes) { return "§<tool_call>\n" + invokes + "§</tool_call>"; }

  static std::string invoke(const std::string& name, const std::string& elements) {
    return "§<invoke name=\"" + name + "\">" + elements + "§</invoke>\n";
  }

  const Json counted = Json::parse(R"({"properties": {"n": {"type": "integer", "maximum": 9}}, "required": ["n"]})");
  ModelFolder folder;
  Tokenizer tokenizer = write_marked_tokenizer(folder.path());
  std::optional<ConstraintCompiler> compiler{std::in_place, tokenizer, tokenizer.vocab_size()};
  ReplyRules rules;
  ReplySyntax syntax{Markup::kMiniMaxM3, Markup::kMiniMaxM3};
};

TEST_F(Constraints, AreEmptyWithoutRules) {
  use_tools({{"f", {}, counted}});
  EXPECT_FALSE(needs_grammar(rules, syntax));
  EXPECT_FALSE(compile());
}

TEST_F(Constraints, GiveAFullAnswerFromEveryStart) {
  rules.content = {kChoice, "", {"yes", "<no>", "a@\"b\"\n"}};
  for (const bool spelled : {false, true}) {
    if (spelled) use_bytes();
    for (const Markup markup : {Markup::kMiniMaxM3, Markup::kQwen3}) {
      for (const ReplyStart start : kStarts) {
        syntax = {markup, markup, start};
        if (spelled) rules.thinking_budget = 20;
        for (const ParsedReply& reply : random_replies()) {
          EXPECT_THAT(reply.content, AnyOf("yes", "<no>", "a@\"b\"\n")) << reply;
        }
      }
    }
  }
}

TEST_F(Constraints, StartAfterTheReasoning) {
  rules.content = {kRegex, "x[0-9]+"};
  syntax.start = ReplyStart::kOpen;
  for (const char* reply : {"x1", "</mm:think>x1", "<mm:think>Hm.</mm:think>x12"}) EXPECT_TRUE(allows(reply)) << reply;
  for (const char* reply : {"", "x", "Hm.", "<mm:think>x1", "<mm:think>§", "</mm:think></mm:think>x1"}) {
    EXPECT_FALSE(allows(reply)) << reply;
  }
  EXPECT_TRUE(starts({"<mm:think>a</mm:", "think", ">", "x1<|end|>"}));
  EXPECT_FALSE(starts({"<mm:think>a</mm:", "think", ">", "y"}));
  EXPECT_FALSE(starts({"<mm:think>a</mm:", "think", ">\n"}));
  syntax = {Markup::kQwen3, Markup::kQwen3, ReplyStart::kOpen};
  EXPECT_TRUE(allows("<think>\nHm.\n</think>\n\nx1"));
}

TEST_F(Constraints, CloseReasoningAtItsBudget) {
  rules.thinking_budget = 3;
  syntax.start = ReplyStart::kOpen;
  for (const bool spelled : {false, true}) {
    if (spelled) use_bytes();
    EXPECT_TRUE(allows("<mm:think>abc</mm:think>and so on"));
    EXPECT_FALSE(starts({"<mm:think>abcd"}));
    EXPECT_TRUE(allows("no reasoning at all"));
  }
  syntax.reasoning = Markup::kNone;
  EXPECT_THAT([&] { compile(); }, fails_with("--reasoning-parser"));
}

TEST_F(Constraints, LeaveACallThatEndsTheReasoningOutOfItsBudget) {
  rules.thinking_budget = 3;
  syntax.start = ReplyStart::kReasoning;
  EXPECT_TRUE(allows("a" + block(invoke("f", ""))));
  EXPECT_TRUE(allows("ab" + block(invoke("f", ""))));
  EXPECT_TRUE(allows("a§b</mm:think>A marker was only quoted."));
  for (const char* reply : {"a§bc", "ab§cd", "§§§§§"}) EXPECT_FALSE(starts({reply})) << reply;
}

TEST_F(Constraints, BanCallsHoweverTheirMarkerIsSpelled) {
  rules.tool_choice = ToolChoice::kNone;
  EXPECT_TRUE(allows("<tool_call> ]<]minimax[> ["));
  EXPECT_FALSE(starts({"a§"}));
  EXPECT_FALSE(starts({"a]<]mini", "max[>["}));
  rules.content = {kStructuralTag, R"({"format": {"type": "any_text"}})"};
  EXPECT_TRUE(allows("a"));
  EXPECT_FALSE(starts({"a§"}));
  rules.content = {};
  syntax.calls = Markup::kQwen3;
  EXPECT_FALSE(starts({"a<tool_call>"}));
}

TEST_F(Constraints, KeepMarkersAndSpecialTokensOutOfJson) {
  rules.content = {kJsonObject};
  EXPECT_TRUE(allows("{\n  \"a\": [1.5e3, \"\\u00e9\\n\", {}, null]\n}"));
  EXPECT_TRUE(starts({"{\"<file", "name>\""}));
  for (const char* text : {"<filename>", "<|end|>", "§", "</mm:think>", "\\ud800\""}) {
    EXPECT_FALSE(starts({"{\"", text})) << text;
  }
  EXPECT_FALSE(starts({"["}));
  EXPECT_FALSE(starts({"{\n" + std::string(41, ' ')}));
  EXPECT_FALSE(starts({"{\n\n"}));
}

TEST_F(Constraints, AllowJustTheStringsOfTheRightLength) {
  const char* const characters[] = {"a", "é", "中", "\\n", "\\\"", "\\\\", "\\u00e9", "\\ud7a3", "\\ud83d\\ude00", ","};
  std::mt19937 random(1);
  for (const auto& [min, max] : {std::pair(0, 0), {0, 1}, {1, 3}, {2, 2}, {2, 40}, {10, 300}}) {
    const Json string = {{"type", "string"}, {"minLength", min}, {"maxLength", max}};
    rules.content = {kJsonSchema, Json{{"properties", {{"a", string}, {"b", {{"type", "string"}}}}}}.dump()};
    for (int round = 0; round < 8; ++round) {
      for (const int length : {std::max(min - 1, 0), min, (min + max) / 2, max, max + 1}) {
        std::string text;
        for (int i = 0; i < length; ++i) text += characters[random() % std::size(characters)];
        const std::string reply = R"({"a":")" + text + (round % 2 == 0 ? R"("})" : R"(","b":"free text"})");
        EXPECT_EQ(allows(reply), min <= length && length <= max) << string << reply;
      }
    }
  }
}

TEST_F(Constraints, CountAStringThatOneTokenOpensAndFills) {
  for (const int limit : {1, 2, 3}) {
    rules.content = {kJsonSchema, Json{{"type", "string"}, {"maxLength", limit}}.dump()};
    EXPECT_EQ(allows(R"("ab")"), limit >= 2);
    rules.content = {kJsonSchema, Json{{"type", "string"}, {"minLength", limit}}.dump()};
    EXPECT_EQ(allows(R"("ab")"), limit <= 2);
  }
}

TEST_F(Constraints, CountStringsInUnionsAndStructuralTags) {
  rules.content = {kJsonSchema, R"({"anyOf": [{"const": ""}, {"type": "string", "minLength": 3}]})"};
  EXPECT_TRUE(allows(R"("")"));
  EXPECT_FALSE(allows(R"("a")"));
  rules.content.source = R"({"type": "string", "anyOf": [{"maxLength": 1}, {"minLength": 5}]})";
  EXPECT_TRUE(allows(R"("a")"));
  EXPECT_FALSE(allows(R"("xyz")"));
  rules.content.source = R"({"anyOf": [{"const": "HELLO"}, {"type": "string", "pattern": "^[a-z\\n]{1,3}$"}]})";
  EXPECT_TRUE(allows(R"("HELLO")"));
  const Json structure = {{"begin", "<f>"}, {"schema", {{"type", "string"}, {"maxLength", 2}}}, {"end", "</f>"}};
  rules.content = {kStructuralTag, Json{{"structures", Json::array({structure})}, {"triggers", {"<f"}}}.dump()};
  EXPECT_TRUE(allows(R"(A "long quote" <f>"x\n"</f> "and more")"));
  EXPECT_FALSE(allows(R"(<f>"x\ny"</f>)"));
}

TEST_F(Constraints, CountTheLongRunThatEndsAPattern) {
  const Json string = {{"type", "string"}, {"pattern", "^[A-Z](.{149,199})$"}};
  use_tools({{"f", {}, {{"properties", {{"s", string}}}}, true}});
  for (const int length : {1, 149, 150, 200, 201}) {
    const std::string text = 'A' + repeated("é", length - 1);
    const bool fits = length == 150 || length == 200;
    rules.content = {kRegex, string["pattern"]};
    EXPECT_EQ(allows(text), fits) << length;
    rules.content = {kJsonSchema, string.dump()};
    EXPECT_EQ(allows('"' + text + '"'), fits) << length;
    EXPECT_EQ(allows(block(invoke("f", "§<s>" + text + "§</s>"))), fits) << length;
  }
}

TEST_F(Constraints, LimitTheLengthOfFormats) {
  rules.content = {kJsonSchema, R"({"type": "string", "format": "uri", "minLength": 1, "maxLength": 2083})"};
  EXPECT_TRUE(allows(R"("https://a.b/c%20d#)" + repeated("e", 2000) + '"'));
  EXPECT_FALSE(allows(R"("https://a.b/)" + repeated("e", 2072) + '"'));
  EXPECT_FALSE(allows(R"("a b")"));
}

TEST_F(Constraints, ReadPatternsAsSchemasMeanThem) {
  const auto use = [&](const char* pattern) {
    rules.content = {kJsonSchema, Json{{"type", "string"}, {"pattern", pattern}}.dump()};
  };
  use("^https://");
  EXPECT_TRUE(allows(R"("https://a/b")"));
  use(R"(\.txt$)");
  EXPECT_TRUE(allows(R"("a.txt")"));
  EXPECT_FALSE(allows(R"("a.txt.gz")"));
  use(R"(\S)");
  EXPECT_TRUE(allows(R"(" hello world\n")"));
  EXPECT_FALSE(allows(R"("  ")"));
  use("cat|dog");
  EXPECT_TRUE(allows(R"("my dog barks")"));
  EXPECT_FALSE(allows(R"("my cow")"));
  rules.content.source = R"({"type": "string", "pattern": "[a-z]+", "maxLength": 5})";
  EXPECT_TRUE(allows(R"("x y z")"));
  EXPECT_FALSE(allows(R"("x y z!")"));
  use(R"(^C:\\[^\s\d]{2,}?(?<quote>")$)");
  EXPECT_TRUE(allows(R"("C:\\aé\"")"));
  EXPECT_FALSE(starts({R"("C:\\a1)"}));
}

TEST_F(Constraints, ForceCalls) {
  use_tools({{"f", {}, counted}, {"g"}, {"odd", {}, Json::parse(R"({"$ref": "elsewhere"})")}});
  rules.tool_choice = ToolChoice::kRequired;
  const std::string f = invoke("f", "§<n>7§</n>"), g = invoke("g", "");
  EXPECT_TRUE(allows(block(f + g + invoke("odd", "§<a>b§</a>"))));
  for (const std::string& reply : {"Sure." + block(f), block(""), block(invoke("f", "")), block(invoke("h", ""))}) {
    EXPECT_FALSE(allows(reply)) << reply;
  }
  rules.only_tool = "g";
  rules.parallel_calls = false;
  EXPECT_FALSE(allows(block(f)));
  EXPECT_FALSE(allows(block(g + g)));
  for (const Markup markup : {Markup::kMiniMaxM3, Markup::kQwen3}) {
    for (const ReplyStart start : kStarts) {
      syntax = {markup, markup, start, syntax.tools};
      for (const ParsedReply& reply : random_replies(10)) {
        EXPECT_THAT(reply.calls, ElementsAre(ParsedReply::Call{"g", "{}"})) << reply;
        EXPECT_THAT(reply.content, IsEmpty());
      }
    }
  }
}

TEST_F(Constraints, LetAForcedToolThatIsNotStrictChooseItsOrder) {
  rules.tool_choice = ToolChoice::kRequired;
  const auto call = [](std::string_view keys) {
    std::string elements;
    for (const char key : keys) elements += fmt::format("§<{0}>1§</{0}>", key);
    return block(invoke("f", elements));
  };
  for (const std::string_view keys : {"abcdefgh", "abcdefghijklmn"}) {
    Json schema = {{"required", {"b", "d"}}};
    for (const char key : keys) schema["properties"][std::string(1, key)] = {{"type", "integer"}};
    use_tools({{"f", {}, schema}});
    for (const char* order : {"bd", "db", "hdcba"}) EXPECT_TRUE(allows(call(order))) << order;
    for (const char* order : {"", "hda", "bdb", "bdz"}) EXPECT_FALSE(allows(call(order))) << order;
    EXPECT_EQ(allows(call("abda")), keys.size() > 8);
  }
  syntax.calls = Markup::kQwen3;
  EXPECT_TRUE(allows("<tool_call>\n{\"name\": \"f\", \"arguments\": {\"d\": 1, \"c\": 2, \"b\": 3}}\n</tool_call>"));
}

TEST_F(Constraints, KeepTheSchemasOfTooManyToolsForFreeOrder) {
  rules.tool_choice = ToolChoice::kRequired;
  std::vector<Tool> tools;
  for (int i = 0; i < 150; ++i) {
    tools.push_back({fmt::format("f{}", i), {}, counted});
    for (const char* key : {"a", "b", "c", "d", "e", "f", "g"})
      tools.back().parameters["properties"][key] = {{"const", 1}};
  }
  use_tools(tools);
  EXPECT_TRUE(allows(block(invoke("f7", "§<n>7§</n>"))));
  EXPECT_FALSE(allows(block(invoke("f7", "§<n>10§</n>"))));
}

TEST_F(Constraints, PassOverSlowPatternsUnlessAToolIsStrict) {
  rules.tool_choice = ToolChoice::kRequired;
  for (const char* end : {"[a-z]{1,100}x$", "[a-z]{1,200}x$"}) {
    Json schema = counted;
    for (const std::string key : {"a", "b", "c", "d"}) {
      schema["properties"][key] = {{"type", "string"}, {"pattern", '^' + key + end}};
    }
    use_tools({{"f", {}, schema}});
    EXPECT_TRUE(allows(block(invoke("f", "§<n>7§</n>§<a>?§</a>"))));
    EXPECT_FALSE(allows(block(invoke("f", "§<n>10§</n>"))));
    use_tools({{"f", {}, schema, true}});
    EXPECT_THAT([&] { compile(); }, fails_with("Cannot use the tools"));
  }
}

TEST_F(Constraints, CountLongArrays) {
  for (const auto& [min, max] : {std::pair(150, 300), {140, 1100}, {1100, 1101}}) {
    rules.content = {kJsonSchema, Json{{"items", {{"const", 1}}}, {"minItems", min}, {"maxItems", max}}.dump()};
    for (const int size : {min - 1, min, (min + max) / 2, max, max + 1}) {
      EXPECT_EQ(allows(Json(std::vector(size, 1)).dump()), min <= size && size <= max) << size;
    }
  }
}

TEST_F(Constraints, HoldOnlyStrictToolsToTheirSchemas) {
  use_tools({{"f", {}, counted, true}, {"g", {}, counted}});
  EXPECT_TRUE(allows("No call."));
  EXPECT_TRUE(allows("Text." + block(invoke("f", "§<n>7§</n>"))));
  EXPECT_FALSE(allows(block(invoke("f", "§<n>10§</n>"))));
  EXPECT_TRUE(allows(block(invoke("g", "§<filename>a]<b\n§</filename>§<n>§<item>x§</item>§</n>"))));
  EXPECT_FALSE(starts({"§<tool_call>\n§<invoke name=\"g\">§<ab>x§</a>"}));
  EXPECT_FALSE(starts({"§<tool_call>\n§<invoke name=\"g\">§<ab>x]<]minimax[>", "["}));
}

TEST_F(Constraints, AllowEitherAFormatOrACall) {
  use_tools({{"f", {}, counted}});
  rules.content = {kChoice, "", {"yes"}};
  EXPECT_TRUE(allows("yes"));
  EXPECT_TRUE(allows(block(invoke("f", ""))));
  EXPECT_FALSE(starts({"yes§"}));
}

TEST_F(Constraints, FollowGrammarsAndStructuralTags) {
  rules.content = {kEbnf, R"g(root ::= "(" root ")" | [a-c]+)g"};
  for (const ParsedReply& reply : random_replies()) EXPECT_THAT(reply.content, MatchesRegex(R"(\(*[a-c]+\)*)"));
  const Json structure = {{"begin", "<f>"}, {"schema", counted}, {"end", "</f>"}};
  rules.content = {kStructuralTag, Json{{"structures", Json::array({structure})}, {"triggers", {"<f"}}}.dump()};
  EXPECT_TRUE(allows(R"(Text <f>{"n": 3}</f> more)"));
  EXPECT_FALSE(allows(R"(Text <f>{"n": 30}</f>)"));
  rules.content.source = R"({"format": {"type": "const_string", "value": "]<]minimax[>[a"}})";
  EXPECT_TRUE(allows("§a"));
}

TEST_F(Constraints, NameWhatIsWrong) {
  const std::pair<ContentFormat, const char*> cases[] = {
      {{kJsonSchema, "{"}, "not valid JSON"},
      {{kJsonSchema, repeated("[", 100'000)}, "nests more than 128"},
      {{kJsonSchema, R"({"$ref": "#"})"}, "loop"},
      {{kJsonSchema, R"({"type": "text"})"}, "`type` cannot be \"text\""},
      {{kJsonSchema, R"({"properties": {"a": {"$ref": "#"}}, "required": ["a"]})"}, "no value fits"},
      {{kJsonSchema, R"({"allOf": [)" + repeated(R"({"anyOf": [{}, {}]},)", 40) + "{}]}"}, "alternatives"},
      {{kRegex, "a(?=b)"}, "lookahead"},
      {{kRegex, R"((a)\1)"}, R"(`\1` is not supported)"},
      {{kRegex, "a$b"}, "anchor"},
      {{kRegex, repeated("(", 1000)}, "nest more than 32"},
      {{kRegex, repeated("[a-z]{100}-", 10)}, "the limit is"},
      {{kRegex, "[a-z]{1,200}x"}, "More than 128 is too slow"},
      {{kRegex, "([a-z] ){1,200}"}, "More than 128 is too slow"},
      {{kEbnf, "root ::= missing"}, "\"missing\" is not defined"},
      {{kRegex, "((ab{100}){100}){10}"}, "repeats written out"},
      {{kEbnf, R"(root ::= Regex ("a"))"}, "`Regex` is not supported"},
      {{kStructuralTag,
        R"({"format": {"type": "json_schema", "style": "qwen_xml", "json_schema": {"allOf": [{}, {}]}}})"},
       "a part cannot be enforced"},
      {{kStructuralTag, "{}"}, "needs a `format`"},
      {{kStructuralTag, R"({"format": {"type": "json_schema", "json_schema": {"not": {}}}})"}, "`not`"},
  };
  testing::internal::CaptureStderr();
  for (const auto& [format, message] : cases) {
    rules.content = format;
    EXPECT_THAT([&] { compile(); }, fails_with(message));
  }
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");

  rules = {.tool_choice = ToolChoice::kRequired};
  use_tools({{"f", {}, Json::parse(R"({"properties": {"a>": {}}})"), true}});
  EXPECT_THAT([&] { compile(); }, fails_with("tool `f`: M3 cannot write the key \"a>\""));
  syntax.calls = Markup::kNone;
  EXPECT_THAT([&] { compile(); }, fails_with("--tool-call-parser"));
  rules = {};
  EXPECT_THAT([&] { compile(); }, fails_with("--tool-call-parser"));
}

TEST_F(Constraints, CompileOnManyThreads) {
  std::vector<std::jthread> threads;
  for (char letter = 'a'; letter < 'i'; ++letter) {
    threads.emplace_back([this, only = static_cast<char>(letter | 1)] {
      const ConstraintFactory make = compiler->compile({{kRegex, {only}}}, syntax, {kEnd});
      EXPECT_THAT(allowed_tokens(*make(), tokenizer.vocab_size()), ElementsAre(only));
    });
  }
}

}  // namespace
}  // namespace dunlin
