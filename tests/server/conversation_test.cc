#include "server/chat_format.h"

#include <gmock/gmock.h>

#include "server/api_error.h"
#include "server/openai_conversation.h"

namespace dunlin {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// Shows any role, but neither parts nor tools.
constexpr std::string_view kPlain = "{% for m in messages %}{{ m.role + ':' + m.content }};{% endfor %}";

// Like M3's: it knows root, reads parts, and drops a system message that is not among the first two.
constexpr std::string_view kPicky = R"(
{%- for m in messages -%}
  {%- if m.role in ['root', 'user', 'assistant', 'tool'] or (m.role == 'system' and (loop.first or messages[0].role == 'root')) -%}
    {{ m.role }}:
    {%- if m.reasoning_content %}({{ m.reasoning_content }}){% endif -%}
    {%- if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endif -%}
    {%- if m.tool_calls %}{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}{% endif %};
  {%- endif -%}
{%- endfor -%}
{%- if tools %}{% for tool in tools %}{{ tool.function | tojson }}{% endfor %}{% endif -%})";

std::string render(std::string_view source, std::string_view body) {
  const ChatFormat format(ChatTemplate::from_source(source, "test"), Tokenizer::bytes());
  return format.render(read_conversation(Field(parse_request_json(body)))).text;
}

TEST(Conversation, InstructionsMergeAtTheTopAndStayInPlaceLater) {
  constexpr std::string_view kBody = R"({"messages": [{"role": "root", "content": "r"},
      {"role": "system", "content": "s"}, {"role": "developer", "content": "d"},
      {"role": "user", "content": "u"}, {"role": "developer", "content": "late"}]})";
  EXPECT_EQ(render(kPicky, kBody), "root:r;system:s\n\nd;user:u;user:late;");
  EXPECT_EQ(render(kPlain, kBody), "system:r\n\ns\n\nd;user:u;system:late;");
}

TEST(Conversation, PartsJoinAsTheTemplateWouldOrElseByLines) {
  constexpr std::string_view kBody =
      R"({"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]})";
  EXPECT_EQ(render(kPicky, kBody), "user:ab;");
  EXPECT_EQ(render(kPlain, kBody), "user:a\nb;");
}

TEST(Conversation, CallsAreParsedAndResultsFollowTheirOrder) {
  EXPECT_EQ(render(kPicky, R"({"messages": [{"role": "assistant", "content": null, "reasoning": "hm", "tool_calls": [
                {"id": "1", "function": {"name": "f", "arguments": "{\"z\":1,\"a\":2}"}},
                {"id": "2", "function": {"name": "g", "arguments": ""}}]},
                {"role": "tool", "tool_call_id": "2", "content": null},
                {"role": "tool", "tool_call_id": "1", "content": "one"}]})"),
            R"(assistant:(hm){"z": 1, "a": 2}{};tool:one;tool:;)");
}

TEST(Conversation, ToolsHaveOneFormAndAreNeverDropped) {
  constexpr std::string_view kBody = R"({"messages": [{"role": "user", "content": "u"}], "tools": [
      {"type": "function", "function": {"strict": true, "parameters": {}, "name": "f"}}, {"function": {"name": "g"}}]})";
  EXPECT_EQ(render(kPicky, kBody), R"(user:u;{"name": "f", "description": null, "parameters": {}, "strict": true})"
                                   R"({"name": "g", "description": null, "parameters": null})");
  EXPECT_THAT([&] { render(kPlain, kBody); }, ThrowsMessage<ApiError>(HasSubstr("no place for `tools`")));
}

TEST(Conversation, ThinkingModeHasItsPrecedence) {
  const auto mode = [](std::string_view variables, std::string_view fields) {
    return render("{{ thinking_mode }}", fmt::format(R"({{"messages": [{{"role": "user"}}], "reasoning_effort": "none",
                                                         "chat_template_kwargs": {{{}}}{}}})",
                                                     variables, fields));
  };
  constexpr std::string_view kAdaptive = R"(, "thinking": {"type": "adaptive"})";
  EXPECT_EQ(mode(R"("enable_thinking": false, "thinking_mode": "enabled")", kAdaptive), "enabled");
  EXPECT_EQ(mode(R"("enable_thinking": true)", kAdaptive), "adaptive");
  EXPECT_EQ(mode(R"("enable_thinking": true)", ""), "enabled");
  EXPECT_EQ(mode("", ""), "disabled");
}

}  // namespace
}  // namespace dunlin
