#include "server/anthropic_tools.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/log.h"
#include "server/api_error.h"
#include "server/request_fields.h"

namespace dunlin {
namespace {

// The client runs these, but sends no schema, as Anthropic's models know them by heart.
constexpr std::array<std::string_view, 5> kSchemalessTypes{"bash_", "text_editor_", "computer_", "browser_", "memory_"};

std::string type_of(const Field& tool) { return tool["type"].string().value_or("custom"); }

bool is_deferred(const Field& tool) { return tool["defer_loading"].boolean() == true; }

Tool read_tool(const Field& field) {
  Tool tool{.name = *field["name"].required().string(),
            .description = field["description"].string(),
            .strict = field["strict"].boolean()};
  tool.parameters = *field["input_schema"].required().object();
  for (const Field& example : field["input_examples"].items(kMaxItems)) {
    if (!tool.description) tool.description.emplace();
    *tool.description += "\nExample input: " + example.json().dump();
  }
  return tool;
}

void read_tool_choice(const Field& choice, ReplyRules& rules) {
  if (!choice) return;
  const std::string type = *choice["type"].required().one_of({"auto", "any", "tool", "none"});
  if (type != "auto") rules.tool_choice = type == "none" ? ToolChoice::kNone : ToolChoice::kRequired;
  if (type == "tool") rules.only_tool = choice["name"].required().string();
  rules.parallel_calls = choice["disable_parallel_tool_use"].boolean() != true;
}

}  // namespace

AnthropicTools::AnthropicTools(const Field& body, ReplyRules& rules) {
  read_tool_choice(body["tool_choice"], rules);
  const std::vector<Field> tools = body["tools"].items(kMaxItems);
  // Only a tool of the client's own can load another.
  const bool can_defer =
      std::ranges::any_of(tools, [](const Field& tool) { return type_of(tool) == "custom" && !is_deferred(tool); }) &&
      std::ranges::none_of(tools, [](const Field& tool) { return type_of(tool).starts_with("tool_search_tool"); });

  std::vector<std::string> hosted;
  for (const Field& tool : tools) {
    const std::string type = type_of(tool);
    const bool is_forced = rules.only_tool && rules.only_tool == tool["name"].string();
    if (type == "custom") {
      add(read_tool(tool), is_forced || !can_defer || !is_deferred(tool), tool);
    } else if (std::ranges::any_of(kSchemalessTypes, [&](auto prefix) { return type.starts_with(prefix); })) {
      refuse(tool.path(),
             "`{}` has the type {:.40}, which only Anthropic's models know. Give it an `input_schema` "
             "and no type",
             tool.path(), type);
    } else if (is_forced) {
      refuse("tool_choice", "`tool_choice` forces the hosted tool {:.40}, which this server cannot run", type);
    } else {
      hosted.push_back(json_quoted(type));
    }
  }
  if (hosted.empty()) return;
  if (entries_.empty() && rules.tool_choice == ToolChoice::kRequired) {
    refuse("tool_choice", "`tool_choice` forces a call, but there are only hosted tools, which this server cannot run");
  }
  log::warning("Hosted tools are not supported: ignored {:.200}", fmt::to_string(fmt::join(hosted, ", ")));
}

void AnthropicTools::add(Tool tool, bool is_listed, const Field& field) {
  if (!places_.emplace(tool.name, entries_.size()).second) field["name"].must_be("unique");
  entries_.push_back({std::move(tool), is_listed, is_listed, is_listed});
}

std::string AnthropicTools::load(const std::string& name) {
  const auto place = places_.find(name);
  if (place == places_.end()) return withdraw(name);
  Entry& entry = entries_[place->second];
  entry.is_callable = true;
  // Describing it only once keeps the prompt linear in the request.
  if (std::exchange(entry.is_described, true)) return fmt::format("The tool {} is available.\n", name);
  return fmt::format(
      R"(This tool is now available: <tool>{{"name": {}, "description": {}, "parameters": {}}}</tool>{})",
      json_quoted(name), json_quoted(entry.tool.description.value_or("")), entry.tool.parameters.dump(), '\n');
}

std::string AnthropicTools::withdraw(const std::string& name) {
  if (const auto place = places_.find(name); place != places_.end()) entries_[place->second].is_callable = false;
  return fmt::format("The tool {} is no longer available.\n", name);
}

std::vector<Tool> AnthropicTools::select(bool Entry::* flag) const {
  std::vector<Tool> tools;
  for (const Entry& entry : entries_) {
    if (entry.*flag) tools.push_back(entry.tool);
  }
  return tools;
}

}  // namespace dunlin
