// An input is a reply, with § for M3's marker, and perhaps the schema of its tool. Its first byte chooses the syntax.
#include "fuzz/target.h"
#include "text/parsed_reply.h"

namespace dunlin::fuzz {
namespace {

constexpr std::string_view kSchema = R"({"properties":{"s":{"type":"string"},"n":{"type":["integer","string","null"]},
"a":{"items":{"$ref":"#"},"prefixItems":[{"enum":["x",1]}]},"o":{"additionalProperties":{"$ref":"#/$defs/u"}}},"$defs":
{"u":{"oneOf":[{"properties":{"s":{"const":"x"}},"additionalProperties":false},{"type":"array"},{"$ref":"#"}]}}})";

constexpr std::string_view kM3Reply = R"(<mm:think>é</mm:think>c§<tool_call>
§<invoke name="f">§<s>"潮"§</s>§<n>-12§</n>§<a>§<item>x§</item>§<item>§<a>[1, {"k": null}]§</a>§</item>§</a>§</invoke>
§invoke name="f">§<o>§<k>§<s>x§</s>§</k>§</o>§ v§</u>§<u>§<item>§<item>§</item>§</item>§<k>1e3§</k>§</u>§</invoke>
§</tool_call> d)";

constexpr std::string_view kQwen3Reply = R"(<think>
é
</think>

c
<tool_call>
{"name": "f", "arguments": {"s": "\"\u6f6e", "a": [1.5, true, {}]}}
</tool_call>
<tool_call>{"arguments": "{\"n\": 1}", "name": "g"</tool_call>)";

constexpr std::string_view kWords = R"(§ §< §</ > §<item> §</item> §<s> §</s> §<a>§</a> §<k>1§</k> §<item>[]§</item>
 §</invoke> §<tool_call> §</tool_call> <tool_call> </tool_call> <think> </think> <mm:think> </mm:think> ]<]mini null
 true 1e999 2.0 \ud800 \ " { } [ ] , : {} [] "name" "arguments" "$ref" "#" "#/properties/a" "#/%2" "#/~" "anyOf" "allOf"
 "type" "enum" "const" "items" "nullable" "patternProperties" "additionalItems" "number" "object" "boolean")";

// The first byte that stands for this syntax.
char syntax_byte(Markup markup) { return static_cast<char>(static_cast<int>(markup) * (1 + 3)); }

bool run(std::string_view input, const std::filesystem::path& /*file*/) {
  if (input.empty()) return false;
  const auto choice = static_cast<uint8_t>(input[0]);
  const auto [reply, schema] = split_input(input.substr(1));
  // Requests cannot nest deeply, and copying a document recurses.
  const auto shallow = [](int depth, Json::parse_event_t, Json&) { return depth < 100; };
  ReplySyntax syntax = syntax_of(static_cast<Markup>(choice % 3), static_cast<ReplyStart>(choice / 9 % 3),
                                 Json::parse(schema, shallow, false));
  syntax.calls = static_cast<Markup>(choice / 3 % 3);

  const std::string text = with_markers(reply);
  const ParsedReply whole = ParsedReply::whole(syntax, text);
  for (const size_t longest : {1, 23}) {
    size_t pieces = text.size();
    if (ParsedReply::parse(syntax, text, [&] { return 1 + (pieces += 7) % longest; }) != whole) {
      throw std::logic_error("the result depends on the cuts");
    }
  }
  return !whole.calls.empty();
}

}  // namespace

Target reply_target() {
  const std::string m3 = syntax_byte(Markup::kMiniMaxM3) + std::string(kM3Reply);
  return {{m3, m3 + kSeparator + std::string(kSchema), syntax_byte(Markup::kQwen3) + std::string(kQwen3Reply)},
          split(kWords),
          run};
}

}  // namespace dunlin::fuzz
