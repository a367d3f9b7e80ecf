#include "text/reply_parser.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "text/parsed_reply.h"

namespace dunlin {
namespace {

using enum ReplyStart;
using Call = ParsedReply::Call;
using testing::IsEmpty;
using testing::SizeIs;

ParsedReply m3(std::string_view text, ReplyStart start = kContent) {
  return ParsedReply::however_cut(syntax_of(Markup::kMiniMaxM3, start), with_markers(text));
}

ParsedReply qwen3(std::string_view text, ReplyStart start = kOpen) {
  return ParsedReply::however_cut(syntax_of(Markup::kQwen3, start), text);
}

ParsedReply prose(std::string reasoning, std::string content) { return {std::move(reasoning), std::move(content)}; }

std::string block(std::string_view elements) {
  return fmt::format("§<tool_call>\n§<invoke name=\"f\">{}§</invoke>\n§</tool_call>", elements);
}

std::string arguments(std::string_view schema, std::string_view elements) {
  const ReplySyntax syntax = syntax_of(Markup::kMiniMaxM3, kContent, Json::parse(schema));
  const ParsedReply reply = ParsedReply::however_cut(syntax, with_markers(block(elements)));
  return reply.calls.size() == 1 && reply.dropped.empty() ? reply.calls[0].arguments : testing::PrintToString(reply);
}

// The JSON of one parameter.
std::string value(std::string_view schema, std::string_view inside) {
  const std::string all =
      arguments(fmt::format(R"({{"properties":{{"v":{}}}}})", schema), fmt::format("§<v>{}§</v>", inside));
  return all.starts_with(R"({"v":)") ? all.substr(5, all.size() - 6) : all;
}

// All the text that an unfinished reply has released.
std::string released(const ReplySyntax& syntax, std::string_view text) {
  std::vector<ReplyDelta> deltas;
  ReplyParser(syntax).push(with_markers(text), deltas);
  std::string all;
  for (const ReplyDelta& delta : deltas) all += delta.text;
  return all;
}

TEST(Reasoning, StartsWhereThePromptLeftOff) {
  EXPECT_EQ(m3("a</mm:think>b", kReasoning), prose("a", "b"));
  EXPECT_EQ(m3("a", kReasoning), prose("a", ""));
  EXPECT_EQ(m3("a", kOpen), prose("", "a"));
  for (const ReplyStart start : {kOpen, kReasoning, kContent}) {
    EXPECT_EQ(m3("<mm:think>\n a \n</mm:think>\n b ", start), prose("\n a \n", "\n b "));
    EXPECT_EQ(m3("</mm:think>b", start), prose("", "b"));
    EXPECT_EQ(m3("", start), prose("", ""));
  }
}

TEST(Reasoning, ACloserWithoutOpenerIsNotContent) { EXPECT_EQ(m3("hm</mm:think>b", kOpen), prose("", "hmb")); }

TEST(Reasoning, LaterTagsAreText) {
  EXPECT_EQ(m3("a<mm:think></mm:think></mm:think><mm:think>", kReasoning),
            prose("a<mm:think>", "</mm:think><mm:think>"));
  EXPECT_EQ(m3("a</mm:think>"), prose("", "a</mm:think>"));
}

TEST(Reasoning, EndsAtAToolBlockButNotAtOtherMarkup) {
  EXPECT_EQ(m3("a" + block(""), kReasoning), (ParsedReply{"a", "", {{"f", "{}"}}}));
  EXPECT_EQ(m3("use §<key></mm:think>b", kReasoning), prose(with_markers("use §<key>"), "b"));
}

TEST(Prose, HoldsBackOnlyWhatMayBecomeMarkup) {
  const ReplySyntax syntax = syntax_of(Markup::kMiniMaxM3, kReasoning);
  EXPECT_EQ(released(syntax, "a </mm:th"), "a ");
  EXPECT_EQ(released(syntax, "a </mm:thx \n"), "a </mm:thx \n");
  EXPECT_EQ(released(syntax, "</mm:think>a </mm:th"), "a </mm:th");
  EXPECT_EQ(released(syntax, "x[0]<]"), "x[0");
  EXPECT_EQ(released(syntax, "a\xE2\x82"), "a");
  EXPECT_EQ(m3("<mm:th"), prose("", "<mm:th"));
  EXPECT_EQ(m3("x]<]mini"), prose("", "x]<]mini"));
  EXPECT_EQ(m3("a\xFF\xE2\x82"), prose("", "a\uFFFD\uFFFD"));
}

TEST(Prose, MarkupThatIsTurnedOffIsText) {
  const std::string calls = with_markers(block("")), text = "<mm:think>a</mm:think>" + calls;
  const auto parse = [&](Markup reasoning, Markup call) {
    return ParsedReply::however_cut({reasoning, call, kReasoning}, text);
  };
  EXPECT_EQ(parse(Markup::kNone, Markup::kNone), prose("", text));
  EXPECT_EQ(parse(Markup::kMiniMaxM3, Markup::kNone), prose("a", calls));
  EXPECT_EQ(parse(Markup::kNone, Markup::kMiniMaxM3), (ParsedReply{"", "<mm:think>a</mm:think>", {{"f", "{}"}}}));
}

TEST(Prose, SaysWhereItIs) {
  ReplyParser parser(syntax_of(Markup::kMiniMaxM3, kReasoning));
  const auto after = [&](std::string_view text) {
    std::vector<ReplyDelta> deltas;
    parser.push(with_markers(text), deltas);
    return parser.in_reasoning() ? "reasoning" : parser.in_tool_block() ? "block" : "content";
  };
  EXPECT_STREQ(after(""), "reasoning");
  EXPECT_STREQ(after("a</mm:think>"), "content");
  EXPECT_STREQ(after("§<tool_call>"), "block");
  EXPECT_STREQ(after("§</tool_call>"), "content");
}

TEST(M3Block, KeepsTextAroundBlocksUnlessItIsBlank) {
  EXPECT_EQ(m3("a\n" + block("") + "\n" + block("") + " \n"), (ParsedReply{"", "a\n", {{"f", "{}"}, {"f", "{}"}}}));
  EXPECT_EQ(m3(block("") + "\n b "), (ParsedReply{"", "\n b ", {{"f", "{}"}}}));
}

TEST(M3Block, RepairsMarkup) {
  for (const char* text : {
           "§<tool_call>§invoke name=\"f\">§<a>x§</a>§</invoke>§</tool_call>",
           "§ <tool_call>§\n<invoke name=\"f\">§  <a>x§\t</a>§ </invoke>§ </tool_call>",
           "§<tool_call>§<invoke name=\"f\">§x§</a>§</invoke>§</tool_call>",
           "§<tool_call>§<invoke name='f'>§§<a>x§§</a>§</invoke>",
           "§<invoke name=f>§<a>x§</a>§</invoke>§</tool_call>§</tool_call>",
       }) {
    EXPECT_EQ(m3(text), (ParsedReply{.calls = {{"f", R"({"a":"x"})"}}})) << text;
  }
  EXPECT_EQ(arguments("{}", "§<o>§ 1 > 0 §</a>§</o>"), R"({"o":{"a":" 1 > 0 "}})");
}

TEST(M3Block, DropsWhatItCannotRepairAndGoesOn) {
  for (const char* broken : {
           "§<invoke name=\"g\">§<a>x§</b>§</invoke>",
           "§<invoke name=\"g\">§<a>§</b>§</invoke>",
           "§<invoke name=\"g\">§<a>x§</invoke>",
           "§<invoke name=\"g\">§<a>x§</a>",
           "§<invoke name=\"g\">§<a>x§<b>y§</b>§</a>§</invoke>",
           "§<invoke name=\"g\">§<a>x§y§</a>§</invoke>",
           "§<invoke name=\"g\">§x§</invoke>",
           "§<invoke name=\"g\"><a>x§</a>§</invoke>",
           "§<invoke name=\"\">§<a>x§</a>§</invoke>",
           "§<a>x§</a>§</invoke>",
           "<invoke name=\"g\"></invoke>",
       }) {
    const ParsedReply reply =
        m3(fmt::format("§<tool_call>\n{}\n§<invoke name=\"f\">§</invoke>§</tool_call>ok", broken));
    EXPECT_EQ(reply.calls, (std::vector<Call>{{"f", "{}"}})) << broken;
    EXPECT_THAT(reply.dropped, SizeIs(1)) << broken;
    EXPECT_EQ(reply.content, "ok") << broken;
  }
  EXPECT_EQ(m3("a § b"), (ParsedReply{.content = "a  b", .dropped = {{}}}));
}

TEST(M3Block, ACutReplyLeaksNoMarkupAndHasOnlyWholeCalls) {
  const std::string text = with_markers("a" + block("§<a>§<b>x§</b>§</a>"));
  const size_t end_of_call = text.find("</invoke>") + 9;
  for (size_t cut = 1 + kM3Marker.size(); cut <= text.size(); ++cut) {
    const ParsedReply reply = ParsedReply::whole(syntax_of(Markup::kMiniMaxM3, kContent), text.substr(0, cut));
    EXPECT_EQ(reply.content, "a") << cut;
    EXPECT_THAT(reply.calls, SizeIs(cut >= end_of_call)) << cut;
  }
}

TEST(M3Block, TakesAnyKey) {
  EXPECT_EQ(arguments("{}", "§<invoke>1§</invoke>§<tool_call>2§</tool_call>§</pets>3§<//pets>§<>4§</>§<\"<>5§</\"<>"),
            R"({"invoke":1,"tool_call":2,"/pets":3,"":4,"\"<":5})");
}

TEST(M3Block, CapsNesting) {
  const auto nested = [](int depth, const std::string& inside) {
    const std::string text = block(repeated("§<a>", depth) + inside + repeated("§</a>", depth));
    return ParsedReply::whole(syntax_of(Markup::kMiniMaxM3, kContent), with_markers(text));
  };
  EXPECT_THAT(nested(64, "1").calls, SizeIs(1));
  EXPECT_THAT(nested(65, "1").dropped, SizeIs(1));
  EXPECT_THAT(nested(100'000, "1").calls, IsEmpty());
  const auto brackets = [](int depth) { return repeated("[", depth) + repeated("]", depth); };
  EXPECT_EQ(nested(1, brackets(63)).calls.at(0).arguments, R"({"a":)" + brackets(63) + "}");
  EXPECT_EQ(nested(1, brackets(64)).calls.at(0).arguments, R"({"a":")" + brackets(64) + "\"}");
}

TEST(M3Types, StringsStayStrings) {
  for (const char* text : {"3", "007", "true", "none", "null", "[1]", " 1 ", "", " "}) {
    EXPECT_EQ(value(R"({"type":"string"})", text), fmt::format("\"{}\"", text));
  }
  EXPECT_EQ(value(R"({"type":"string"})", "\"é\\\n\x01"), R"("\"é\\\n\u0001")");
}

TEST(M3Types, FollowTheSchema) {
  const char* const cases[][3] = {
      {R"({"type":"integer"})", " 123456789012345678901234567890\n", "123456789012345678901234567890"},
      {R"({"type":"integer"})", "2.0", "2.0"},
      {R"({"type":"integer"})", "2.5", R"("2.5")"},
      {R"({"type":"integer"})", "007", R"("007")"},
      {R"({"type":"integer"})", "null", R"("null")"},
      {R"({"type":"integer"})", "", R"("")"},
      {R"({"type":"number"})", "1e999", R"("1e999")"},
      {R"({"type":"boolean"})", "1", R"("1")"},
      {R"({"type":"array"})", " \n", "[]"},
      {R"({"type":"array"})", "[1, ", R"("[1, ")"},
      {R"({"type":"array"})", "{}", R"("{}")"},
      {R"({"type":"array"})", "§<tag>a§</tag>", R"(["a"])"},
      {R"({"type":"object"})", R"({"a": 1})", R"({"a": 1})"},
      {R"({"type":"object"})", "§<item>1§</item>", R"({"item":1})"},
      {R"({"type":["string","null"]})", "null", "null"},
      {R"({"type":["string","null"]})", "nullable", R"("nullable")"},
      {R"({"type":["null","string"]})", "", R"("")"},
      {R"({"type":["integer","null"]})", "", "null"},
      {R"({"type":"integer","nullable":true})", "null", "null"},
      {R"({"type":["string","integer"]})", "1", R"("1")"},
      {R"({"type":["integer","string"]})", "1", "1"},
      {R"({"type":["integer","string","number"]})", "1.5", R"("1.5")"},
      {R"({"type":["object","array"]})", "§<item>1§</item>", "[1]"},
      {R"({"enum":["1",2]})", "1", R"("1")"},
      {R"({"enum":["1",2]})", "2", "2"},
      {R"({"const":true})", "true", "true"},
      {R"({"items":{"type":"string"}})", "§<item>1§</item>", R"(["1"])"},
      {R"({"properties":{}})", "", "{}"},
      {R"({"allOf":[{"description":""},{"type":"string"}]})", "1", R"("1")"},
      {R"({"prefixItems":[{"type":"string"}],"items":{}})", "§<item>1§</item>§<item>1§</item>", R"(["1",1])"},
      {R"({"items":[{}],"additionalItems":{"type":"string"}})", "§<item>1§</item>§<item>1§</item>", R"([1,"1"])"},
      {R"({"patternProperties":{"^a":{"type":"string"}}})", "§<a>1§</a>", R"({"a":"1"})"},
      {R"({"properties":{"a":{}},"additionalProperties":{"type":"string"}})", "§<a>1§</a>§<b>1§</b>",
       R"({"a":1,"b":"1"})"},
      {R"({"type":7,"properties":[],"anyOf":{},"enum":3,"$ref":"#/no"})", "1", "1"},
  };
  for (const auto& [schema, inside, json] : cases) EXPECT_EQ(value(schema, inside), json) << schema;
}

TEST(M3Types, AreGuessedWithoutASchema) {
  const char* const cases[][2] = {
      {"1.50", "1.50"},
      {"null", "null"},
      {"\"a\"", "\"a\""},
      {"1 2", "\"1 2\""},
      {R"("\ud800")", R"("\"\\ud800\"")"},
      {"", "\"\""},
      {"§<item>§<item>1§</item>§</item> §<item>§<item>1§</item>§<b>§</b>§</item>", R"([[1],{"item":1,"b":""}])"},
      {"§<item>§<item>1§</item>§</item>§<b>§<item>2§</item>§</b>", R"({"item":[1],"b":[2]})"},
  };
  for (const auto& [inside, json] : cases) EXPECT_EQ(value("true", inside), json);
}

TEST(M3Types, AMemberChoosesTheBranchOfAUnion) {
  const std::string_view tagged = R"({"oneOf":[{"properties":{"kind":{"const":"name"},"v":{"type":"string"}}},
                                               {"properties":{"kind":{"const":"id"},"v":{"type":"integer"}}}]})";
  EXPECT_EQ(arguments(tagged, "§<kind>name§</kind>§<v>1§</v>"), R"({"kind":"name","v":"1"})");
  EXPECT_EQ(arguments(tagged, "§<kind>id§</kind>§<v>1§</v>"), R"({"kind":"id","v":1})");
  EXPECT_EQ(arguments(tagged, "§<kind>other§</kind>§<v>1§</v>"), R"({"kind":"other","v":"1"})");
  EXPECT_EQ(arguments(R"({"anyOf":[{"properties":{"v":{"type":"string"}},"additionalProperties":false},
                                   {"properties":{"id":{},"v":{"type":"integer"}}}]})",
                      "§<id>1§</id>§<v>1§</v>"),
            R"({"id":1,"v":1})");
}

TEST(M3Types, FollowReferencesThroughCycles) {
  EXPECT_EQ(arguments(R"({"$ref":"#","properties":{"next":{"$ref":"#"},"v":{"$ref":"#/$defs/a%20b~1c"}},
                          "$defs":{"a b/c":{"anyOf":[{"$ref":"#/properties/v"},{"type":"string"}]}}})",
                      "§<next>§<next>§<v>1§</v>§</next>§</next>"),
            R"({"next":{"next":{"v":"1"}}})");
}

TEST(M3Types, SharedBranchesDoNotMultiply) {
  std::string levels;
  for (int i = 0; i < 100; ++i) {
    levels += fmt::format(R"("{0}":{{"anyOf":[{{"$ref":"#/d/{1}"}},{{"$ref":"#/d/{1}"}}]}},)", i, i + 1);
  }
  // The string is declared after 2^100 paths.
  const std::string schema = R"({"properties":{"v":{"anyOf":[{"$ref":"#/d/0"},{"type":"string"}]}},"d":{)" + levels +
                             R"("100":{"type":"boolean"}}})";
  EXPECT_EQ(arguments(schema, "§<v>1§</v>"), R"({"v":"1"})");
  EXPECT_EQ(arguments(schema, "§<v>true§</v>"), R"({"v":true})");
}

TEST(M3Streaming, SendsAStringAsSoonAsNothingElseCanComeOfIt) {
  const char* const cases[][3] = {
      {R"({"type":"string"})", "12", R"("12)"},
      {R"({"type":["string","null"]})", "nul", ""},
      {R"({"type":["string","null"]})", "no", R"("no)"},
      {R"({"type":["integer","string"]})", "12", ""},
      {R"({"type":["integer","string"]})", "12 m", R"("12 m)"},
      {R"({"items":{"properties":{"a":{"type":"string"}}}})", "§<item>§<a>1", R"([{"a":"1)"},
      {"{}", "[1, 2", ""},
      {"{}", "[section", R"("[section)"},
      {"{}", "§<a>x", R"({"a":"x)"},
  };
  for (const auto& [schema, inside, sent] : cases) {
    const Json parameters = {{"properties", {{"v", Json::parse(schema)}}}};
    EXPECT_EQ(released(syntax_of(Markup::kMiniMaxM3, kContent, parameters),
                       fmt::format("§<tool_call>§<invoke name=\"f\">§<v>{}", inside)),
              fmt::format(R"(f{{"v":{})", sent));
  }
}

TEST(Streaming, ALongArgumentArrivesAsItIsProduced) {
  for (const auto& [markup, start] : {std::pair{Markup::kMiniMaxM3, "§<tool_call>\n§<invoke name=\"f\">§<v>a"},
                                      {Markup::kQwen3, "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"v\": \"a"}}) {
    ReplyParser parser(syntax_of(markup, kContent));
    std::vector<ReplyDelta> deltas;
    parser.push(with_markers(start), deltas);
    for (int i = 0; i < 2000; ++i) {
      deltas.clear();
      parser.push(fmt::format(" {}", i), deltas);
      ASSERT_EQ(deltas, (std::vector<ReplyDelta>{{ReplyDelta::Kind::kArguments, fmt::format(" {}", i)}}));
    }
  }
}

TEST(Qwen3, TheTemplatesNewlinesAreMarkup) {
  EXPECT_EQ(qwen3("<think>\na\n\nb\n</think>\n\nc\n"), prose("a\n\nb", "c\n"));
  EXPECT_EQ(qwen3("<think>\n\n</think>\n\n c"), prose("", " c"));
  EXPECT_EQ(qwen3("\na</think>c", kReasoning), prose("a", "c"));
  const std::string call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": [\"}</tool_call>\"]}}\n</tool_call>";
  const Call parsed = {"f", R"({"a": ["}</tool_call>"]})"};
  EXPECT_EQ(qwen3("c\n\n" + call + "\n" + call), (ParsedReply{"", "c\n", {parsed, parsed}}));
  EXPECT_EQ(qwen3("<think>\na\n" + call), (ParsedReply{"a", "", {parsed}}));
}

TEST(Qwen3, ASentenceMayMentionTheTag) {
  EXPECT_EQ(qwen3("<think>use\n<tool_call> tags</think><tool_call>."), prose("use\n<tool_call> tags", "<tool_call>."));
}

TEST(Qwen3, RepairsCalls) {
  for (const char* text : {
           R"(<tool_call>{"arguments": {"a":1}, "id": [{"name": 2}], "name": "f"}</tool_call>)",
           R"(<tool_call> {"name": "f", "arguments": {"a":1} </tool_call>)",
           R"(<tool_call>{"name": "f", "parameters": {"a":1}})",
           R"(<tool_call>{"name": "\u0066", "arguments": "{\"a\":1}"}</tool_call>)",
       }) {
    EXPECT_EQ(qwen3(text), (ParsedReply{.calls = {{"f", R"({"a":1})"}}})) << text;
  }
  EXPECT_EQ(qwen3(R"(<tool_call>{"name": "f"} {"name": "g", "arguments": null}</tool_call>)"),
            (ParsedReply{.calls = {{"f", "{}"}, {"g", "{}"}}}));
}

TEST(Qwen3, DropsWhatItCannotRepairAndGoesOn) {
  for (const char* broken : {
           R"({"name": "g", "arguments": {"a": "é}})",
           R"({"name": "g", "arguments": {"a": 01}})",
           R"({"name": "g", "arguments": {"a": é}})",
           R"({"name": "g", "arguments": [1]})",
           R"({"name": "g", "arguments": {}, "arguments": {}})",
           R"({"name": "g", "name": "h"})",
           R"({"name": 1, "arguments": {}})",
           "g(a=1)",
       }) {
    const ParsedReply reply =
        qwen3(fmt::format("<tool_call>\n{}\n</tool_call>\n<tool_call>\n{{\"name\": \"f\"}}\n</tool_call>ok", broken));
    EXPECT_EQ(reply.calls, (std::vector<Call>{{"f", "{}"}})) << broken;
    EXPECT_THAT(reply.dropped, SizeIs(1)) << broken;
    EXPECT_EQ(reply.content, "ok") << broken;
  }
  EXPECT_EQ(qwen3(R"(<tool_call>{"name": "f", "arguments": {"a":1})"), (ParsedReply{.dropped = {{"f", R"({"a":1)"}}}));
}

}  // namespace
}  // namespace dunlin
