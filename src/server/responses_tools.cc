#include "server/responses_tools.h"

#include <utility>

#include "server/api_error.h"
#include "server/request_fields.h"
#include "server/responses_custom_input.h"

namespace dunlin {
namespace {

constexpr size_t kMaxNameBytes = 256;
constexpr std::string_view kDefaultNamespace = "functions";

std::string read_name(const Field& field) {
  std::string name = *field.required().string();
  if (name.empty() || name.size() > kMaxNameBytes) field.must_be(fmt::format("of 1 to {} bytes", kMaxNameBytes));
  return name;
}

std::string function_name(const std::string& name_space, const std::string& name) {
  return name_space.empty() || name_space == kDefaultNamespace ? name : name_space + "__" + name;
}

// A grammar is shown to the model, not enforced.
Json custom_parameters(const Field& format) {
  std::string description = "The tool's whole input, as plain text.";
  if (format["type"].one_of({"text", "grammar"}) == "grammar") {
    description +=
        fmt::format(" It must match this {} grammar:\n{}", *format["syntax"].required().one_of({"lark", "regex"}),
                    *format["definition"].required().string());
  }
  Json schema = {{"type", "object"}};
  schema["properties"][kCustomParameter] = {{"type", "string"}, {"description", std::move(description)}};
  schema["required"].push_back(kCustomParameter);
  return schema;
}

}  // namespace

std::string read_function_name(const Field& item) {
  return function_name(item["namespace"].string().value_or(""), *item["name"].required().string());
}

void ResponsesTools::read(const Field& list) {
  for (const Field& field : list.items(kMaxItems)) {
    const std::string type = read_name(field["type"]);
    if (type == "namespace") {
      read_namespace(field);
    } else if (type == "function" || type == "custom") {
      read_tool(field, {});
    } else {
      ignored_.insert(type);
    }
  }
}

// Its description can be long, so only its first tool carries it.
void ResponsesTools::read_namespace(const Field& field) {
  const std::string name = read_name(field["name"]);
  std::string description = field["description"].string().value_or("");
  for (const Field& member : field["tools"].required().items(kMaxItems)) {
    Tool& function = read_tool(member, name);
    if (description.empty()) continue;
    function.description = fmt::format("About the {} tools: {}\n\n{}", name, std::exchange(description, {}),
                                       function.description.value_or(""));
  }
}

Tool& ResponsesTools::read_tool(const Field& field, const std::string& name_space) {
  ClientTool tool{.name = read_name(field["name"]),
                  .name_space = name_space,
                  .is_custom = field["type"].required().one_of({"function", "custom"}) == "custom"};
  Tool function{.name = function_name(name_space, tool.name),
                .description = field["description"].string(),
                .strict = field["strict"].boolean()};
  if (tool.is_custom) {
    function.parameters = custom_parameters(field["format"]);
  } else if (const Json* schema = field["parameters"].object()) {
    function.parameters = *schema;
  }

  const auto [entry, is_new] = declared_.try_emplace(function.name, tool, functions_.size());
  if (is_new) return functions_.emplace_back(std::move(function));
  if (entry->second.tool.name != tool.name) {
    refuse(field.path(), "The model would know both `{}` and an earlier tool as `{}`", field.path(), function.name);
  }
  entry->second.tool = std::move(tool);
  return functions_[entry->second.place] = std::move(function);
}

void ResponsesTools::read_choice(const Field& choice, ReplyRules& rules) const {
  if (choice && choice.json().is_object()) {
    const std::string type = read_name(choice["type"]);
    if (type != "function" && type != "custom") refuse_unbuilt(choice, "of the type " + type);
    rules.tool_choice = ToolChoice::kRequired;
    rules.only_tool = read_function_name(choice);
    return;
  }
  const auto word = choice.one_of({"auto", "none", "required"});
  if (word == "none") rules.tool_choice = ToolChoice::kNone;
  if (word != "required") return;
  if (declared_.empty() && !ignored_.empty()) refuse_unbuilt(choice, "that forces the hosted " + *ignored_.begin());
  rules.tool_choice = ToolChoice::kRequired;
}

ClientTool ResponsesTools::client_tool(const std::string& function_name) const {
  const auto found = declared_.find(function_name);
  return found == declared_.end() ? ClientTool{.name = function_name} : found->second.tool;
}

}  // namespace dunlin
