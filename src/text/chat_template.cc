#include "text/chat_template.h"

#include <map>

#include "base/files.h"
#include "text/jinja/builtins.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/parser.h"
#include "text/jinja/python_strings.h"
#include "text/tokenizer_config.h"

namespace dunlin {
namespace {

using jinja::borrowed;
using jinja::Dict;
using jinja::Value;

constexpr std::string_view kBuiltinSource = R"({% for message in messages %}
<|start|>{{ message.role }}
{% if message.content is string %}
{{ message.content }}
{%- else %}
{{ message.content | map(attribute='text') | join }}
{%- endif %}<|end|>
{% endfor %}
{% if add_generation_prompt %}
<|start|>assistant
{% endif %}
)";

// transformers finds the end of the message to continue by this text, and a template can see it.
constexpr std::string_view kContinueMark = "CONTINUE_FINAL_MESSAGE_TAG ";

jinja::Program compile(std::string_view source, std::string_view name) {
  try {
    return jinja::parse(source);
  } catch (const Error& error) {
    fail("{}, {}", name, error.what());
  }
}

// The content of the final message, or the last part of it that has text.
Json& final_text(Json& messages) {
  if (messages.is_array() && !messages.empty() && messages.back().contains("content")) {
    Json& content = messages.back()["content"];
    if (content.is_string()) return content;
    for (size_t i = content.is_array() ? content.size() : 0; i-- > 0;) {
      if (content[i].contains("text") && content[i]["text"].is_string()) return content[i]["text"];
    }
  }
  fail("continue_final_message needs a final message with text");
}

void cut_at_mark(std::string& prompt, std::string_view continued) {
  const size_t mark = prompt.rfind(jinja::strip(kContinueMark));
  if (mark == std::string::npos || jinja::find_text(prompt, jinja::strip(continued)) == std::string::npos) {
    fail("continue_final_message cannot be used here, as the chat template changes or drops the final message");
  }
  // A template that trims the mark's space would have trimmed the message's own.
  const bool was_trimmed = prompt.compare(mark, kContinueMark.size(), kContinueMark) != 0;
  prompt.resize(mark);
  if (was_trimmed) prompt.resize(jinja::strip(prompt, jinja::Sides::kRight).size());
}

}  // namespace

struct ChatTemplate::State {
  std::optional<jinja::Program> plain, with_tools;
  std::map<std::string, std::string> named_tokens;

  std::string render(const Dict& given) const {
    Dict variables;
    for (const auto& [name, text] : named_tokens) variables.set(borrowed(name), borrowed(text));
    variables.set(borrowed("tools"), jinja::None{});
    variables.set(borrowed("documents"), jinja::None{});
    variables.set(borrowed("add_generation_prompt"), false);
    for (const auto& [name, value] : given.entries()) variables.set(name, value);

    const auto& program = with_tools && !variables.find(borrowed("tools"))->is<jinja::None>() ? with_tools : plain;
    if (!program) fail("this model has no chat template named 'default'");
    try {
      return jinja::render(*program, variables);
    } catch (const jinja::Raised& raised) {
      fail("the chat template refused the conversation: {}", raised.what());
    } catch (const Error& error) {
      fail("the chat template cannot render the conversation: {}", error.what());
    }
  }
};

std::optional<ChatTemplate> ChatTemplate::load(const std::filesystem::path& folder) {
  TokenizerConfig config = read_tokenizer_config(folder);
  auto state = std::make_shared<State>();
  state->named_tokens = std::move(config.named_tokens);
  const auto compile_file = [](const std::filesystem::path& path) -> std::optional<jinja::Program> {
    if (!exists(path)) return std::nullopt;
    return compile(read_text_file(path), path.string());
  };
  const auto compile_entries = [&](const std::map<std::string, std::string>& sources,
                                   const std::filesystem::path& path) {
    const std::string name = "the chat template in " + path.string();
    if (sources.contains("default")) state->plain = compile(sources.at("default"), name);
    if (sources.contains("tool_use")) state->with_tools = compile(sources.at("tool_use"), name + " for tool_use");
  };

  state->plain = compile_file(folder / "chat_template.jinja");
  state->with_tools = compile_file(folder / "additional_chat_templates/tool_use.jinja");
  if (state->plain || state->with_tools) return ChatTemplate(state);
  if (!config.chat_templates.empty()) {
    compile_entries(config.chat_templates, folder / "tokenizer_config.json");
  } else if (const auto path = folder / "chat_template.json"; exists(path)) {
    compile_entries(interpret_json_file(path, read_chat_templates), path);
  } else {
    return std::nullopt;
  }
  return ChatTemplate(state);
}

ChatTemplate ChatTemplate::from_source(std::string_view source, std::string_view name) {
  return ChatTemplate(std::make_shared<State>(State{.plain = compile(source, name)}));
}

ChatTemplate ChatTemplate::for_model(const std::filesystem::path& folder, std::string_view source,
                                     std::string_view name) {
  return ChatTemplate(std::make_shared<State>(
      State{.plain = compile(source, name), .named_tokens = read_tokenizer_config(folder).named_tokens}));
}

ChatTemplate ChatTemplate::builtin() { return from_source(kBuiltinSource, "the built-in chat template"); }

std::string ChatTemplate::render(const Json& variables, bool continue_final_message) const {
  // This also checks the depth, before anything else recurses.
  const Value given = Value::from_json(variables);
  if (!given.dict()) fail("the variables of a chat template must be an object");
  if (!continue_final_message) return state_->render(*given.dict());

  if (const Value* adds = given.dict()->find(borrowed("add_generation_prompt")); adds && adds->truthy()) {
    fail("continue_final_message and add_generation_prompt cannot both be set; turn add_generation_prompt off");
  }
  Json marked = variables;
  auto& text = final_text(marked["messages"]).get_ref<std::string&>();
  const size_t size = text.size();
  text += kContinueMark;
  std::string prompt = state_->render(*Value::from_json(marked).dict());
  cut_at_mark(prompt, std::string_view(text).substr(0, size));
  return prompt;
}

}  // namespace dunlin
