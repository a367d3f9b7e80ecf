#include "text/chat_template.h"

#include <random>
#include <thread>

#include "base/json.h"
#include "text/model_folder.h"

// tests/e2e compares the language with Jinja's. These are the errors and limits.
namespace dunlin {
namespace {

std::string render(const std::string& source, const Json& variables = Json::object()) {
  return ChatTemplate::from_source(source, "t.jinja").render(variables);
}

std::string repeated(const std::string& text, int times) {
  std::string out;
  while (times-- > 0) out += text;
  return out;
}

TEST(ChatTemplate, BuiltInOneRendersFromManyThreads) {
  const ChatTemplate chat = ChatTemplate::builtin();
  const Json variables = Json::parse(R"({"add_generation_prompt": true, "messages": [
      {"role": "system", "content": "Be brief."}, {"role": "user", "content": [{"text": "H"}, {"text": "i"}]}]})");
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      EXPECT_EQ(chat.render(variables),
                "<|start|>system\nBe brief.<|end|>\n<|start|>user\nHi<|end|>\n<|start|>assistant\n");
    });
  }
}

TEST(ChatTemplate, ContinuesTheFinalMessage) {
  const ChatTemplate chat = ChatTemplate::builtin();
  Json variables = Json::parse(R"({"messages": [{"role": "assistant", "content": "Once "}]})");
  EXPECT_EQ(chat.render(variables, true), "<|start|>assistant\nOnce ");
  variables["add_generation_prompt"] = true;
  EXPECT_THAT([&] { chat.render(variables, true); }, fails_with("cannot both be set"));
  EXPECT_THAT([&] { chat.render(Json::object(), true); }, fails_with("final message with text"));
}

TEST(ChatTemplate, LooksInEachFileInTurn) {
  const ModelFolder folder;
  const auto rendered = [&] { return ChatTemplate::load(folder.path()).value().render(Json::object()); };
  EXPECT_FALSE(ChatTemplate::load(folder.path()));
  folder.write("chat_template.json", R"({"chat_template": "third"})");
  EXPECT_EQ(rendered(), "third");
  folder.write("tokenizer_config.json", R"({"chat_template": "second", "eos_token": "."})");
  EXPECT_EQ(rendered(), "second");
  folder.write("chat_template.jinja", "\xEF\xBB\xBF{# a note #}\r\nfirst{{ eos_token }}\r\n");
  EXPECT_EQ(rendered(), "first.");
  folder.write("chat_template.jinja", "{% if %}");
  EXPECT_THAT(rendered, fails_with("chat_template.jinja, line 1"));
}

TEST(ChatTemplate, RefusesAtLoadWhatItCannotRun) {
  const std::pair<std::string, std::string> cases[] = {
      {"{% include 'a' %}", "the tag 'include'"},
      {"{% if false %}{{ a | wordwrap }}{% endif %}", "the filter 'wordwrap'"},
      {"{{ a is escaped }}", "the test 'escaped'"},
      {"{{ a.zfill(3) }}", "the method zfill()"},
      {"{{ lipsum() }}", "the function lipsum()"},
      {"{% for a in b recursive %}{% endfor %}", "recursive loops"},
      {"{% for a in b %}{% macro f() %}{% endmacro %}{% endfor %}", "a macro inside"},
      {"{% for a in b %}text", "the block that starts here has no endfor"},
      {"{{ a b }}", "expected the end of the tag, but found \"b\""},
      {"\xFF", "the text is not valid UTF-8"},
      {"{{ " + repeated("(", 100'000) + " }}", "nesting"},
      {"{{ " + repeated("not ", 100'000) + " }}", "nesting"},
      {repeated("{% if a %}", 10'000), "nesting"},
      {"{{ a" + repeated("+a", 100'000) + " }}", "an expression is more than"}};
  for (const auto& [source, message] : cases) {
    EXPECT_THAT([&] { ChatTemplate::from_source("one\r\ntwo\n" + source, "t.jinja"); },
                fails_with("t.jinja, line 3: " + message));
  }
}

TEST(ChatTemplate, SaysWhyRenderingFailed) {
  EXPECT_THAT([] { render("{{ raise_exception('roles must alternate') }}"); },
              fails_with("refused the conversation: roles must alternate"));
  EXPECT_THAT([] { render("\n{{ tool.name }}"); }, fails_with("line 2: 'tool' is undefined"));
  EXPECT_THAT([] { render("{{ 'a' + none }}"); }, fails_with("cannot add a string and none"));
}

TEST(ChatTemplate, BoundsRecursionWorkAndMemory) {
  const auto growing = [](const std::string& start, const std::string& step) {
    return "{% set ns = namespace(v=" + start + ") %}{% for i in range(999) %}{% set ns.v = " + step +
           " %}{% endfor %}";
  };
  // Uses up 98% of the work, cheaply.
  const std::string spent = "{% set s = 'a' * 160000 %}{% for i in range(980) if 'b' in s %}{% endfor %}";
  ASSERT_EQ(render(spent + "{{ range(9999) | list | length }}"), "9999");
  const std::pair<std::string, std::string> cases[] = {
      {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "too deeply"},
      {"{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "too much work"},
      {"{{ 'a' | map(" + repeated("'map', ", 20'000) + "'list') | list }}", "too many arguments"},
      {spent + "{{ range(9999) | unique | list }}", "too much work"},
      {spent + "{{ ([[1]] * 9999) | sum(start=[]) }}", "too much work"},
      {spent + "{{ range(9999) | select('in', range(9999)) | list }}", "too much work"},
      {spent + "{% set text = 'a' * 99999 %}{% for i in range(999) if 'b' is in text %}{% endfor %}", "too much work"},
      {"{{ 'ab' * 10 ** 15 }}", "longer than"},
      {"{{ 9 ** (9 ** 9) }}", "too large"},
      {growing("'a'", "ns.v ~ ns.v"), "too much work"},
      {growing("[]", "[ns.v]"), "nested"},
      {growing("[]", "[ns.v, ns.v]"), "too large"}};
  for (const auto& [source, message] : cases) EXPECT_THAT([&] { render(source); }, fails_with(message)) << source;
  const Json deep = Json::parse(R"({"a": )" + repeated("[", 100'000) + repeated("]", 100'000) + "}");
  EXPECT_THAT([&] { render("", deep); }, fails_with("nested"));
}

// Copying the messages or the text at each pass would run out of the work that is allowed.
TEST(ChatTemplate, IsLinearInTheConversation) {
  constexpr int kCount = 50'000;
  const Json variables{{"messages", std::vector(kCount, Json{{"content", std::string(100, 'a')}})}};
  EXPECT_EQ(render("{% set ns = namespace(text='') %}{% for m in messages %}"
                   "{% set ns.text = ns.text + messages[(messages | length) - loop.index].content %}"
                   "{% endfor %}{{ ns.text | length }}",
                   variables),
            std::to_string(100 * kCount));
}

TEST(ChatTemplate, DamagedSourceRendersOrThrowsAnError) {
  const std::string whole =
      "{% macro f(a, b=2) -%}{{ a[1:] ~ b }}{% endmacro %}{# c #}{% raw %}{{{% endraw %}{% set n = namespace(k={'a': "
      "1.5}) %}"
      "{% for k, v in n.k.items() if v is gt 1 %}{{ f('\\x41é'.split('A') | map('upper') | list) }}{% else %}x{% "
      "endfor %}";
  ASSERT_EQ(render(whole), "{{['É']2");
  std::mt19937 random(2);
  int refused = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string source = whole;
    source.replace(random() % source.size(), random() % 6, whole.substr(random() % whole.size(), random() % 4));
    try {
      render(source);
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 1000);
}

}  // namespace
}  // namespace dunlin
