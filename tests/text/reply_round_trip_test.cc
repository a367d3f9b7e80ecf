// Random replies, written as the models' templates write them, parse back to what they were made from.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <random>

#include "text/parsed_reply.h"

namespace dunlin {
namespace {

class Maker {
 public:
  // Hard to parse, but never a marker, a closing think tag or the start of a Qwen3 block.
  std::string text() {
    static constexpr std::array kParts = {"a", " ",  "\n",   "7",      "-1.5",    "true",  "null", "[",
                                          "]", "{}", "\"",   "\\",     "\t\x01",  "é",     "潮",   "🌊",
                                          "<", ">",  "</a>", "<item>", "]<]mini", "</mm:", "&lt;", "<tool_"};
    std::string made;
    for (size_t parts = below(5); parts > 0; --parts) made += kParts.at(below(kParts.size()));
    return made;
  }

  // A value that has no null members, and a schema that tells its types. `definitions` takes what that refers to.
  std::pair<Json, Json> value(Json& definitions, int depth) {
    auto [made, schema] = plain_value(definitions, depth);
    const std::string name = std::to_string(definitions.size());
    switch (below(6)) {
      case 0:
        definitions[name] = schema;
        return {made, {{"$ref", "#/$defs/" + name}}};
      case 1:
        return {made, {{"allOf", {Json{{"title", "t"}}, schema}}}};
      case 2:
        return {made, {{below(2) ? "anyOf" : "oneOf", {schema, Json{{"type", "string"}}}}}};
      default:
        return {made, schema};
    }
  }

  std::pair<Json, Json> object(Json& definitions, int depth) {
    static constexpr std::array kKeys = {"a", "item", "invoke", "tool_call", "-C", "$top", "名 称", "/v1", "\"<", ""};
    Json made = Json::object(), properties = Json::object();
    for (size_t members = below(4); members > 0; --members) {
      const char* key = kKeys.at(below(kKeys.size()));
      std::tie(made[key], properties[key]) = value(definitions, depth + 1);
    }
    return {made, {{"type", "object"}, {"properties", properties}}};
  }

  size_t below(size_t bound) { return random_() % bound; }

 private:
  std::pair<Json, Json> plain_value(Json& definitions, int depth) {
    switch (below(depth < 4 ? 7 : 5)) {
      case 0:
        return {static_cast<int64_t>(random_()) >> below(64), {{"type", "integer"}}};
      case 1:
        return {std::ldexp(below(999), static_cast<int>(below(200)) - 100), {{"type", "number"}}};
      case 2:
        return {below(2) == 0, {{"type", "boolean"}}};
      case 5:
        return object(definitions, depth);
      case 6: {
        Json made = Json::array(), items = Json::array();
        for (size_t i = 0, count = below(4); i < count; ++i) {
          const bool is_null = below(8) == 0;
          std::tie(made[i], items[i]) =
              is_null ? std::pair<Json, Json>{nullptr, {{"type", {"number", "null"}}}} : value(definitions, depth + 1);
        }
        return {made, {{"type", "array"}, {"prefixItems", items}}};
      }
      default:
        return {text(), {{"type", "string"}}};
    }
  }

  std::mt19937_64 random_{11};  // NOLINT(bugprone-random-generator-seed)
};

std::string m3_elements(const Json& value) {
  if (value.is_string()) return value;
  if (value.is_primitive()) return value.is_null() ? "" : value.dump();
  std::string elements;
  for (const auto& [name, child] : value.items()) {
    const std::string key = value.is_array() ? "item" : name;
    elements += "§<" + key + ">" + m3_elements(child) + "§</" + key + ">";
  }
  return elements;
}

std::string m3_text(const ParsedReply& reply) {
  std::string text = "<mm:think>" + reply.reasoning + "</mm:think>" + reply.content + "§<tool_call>\n";
  for (const auto& [name, arguments] : reply.calls) {
    text += "§<invoke name=\"" + name + "\">" + m3_elements(Json::parse(arguments)) + "§</invoke>\n";
  }
  return with_markers(text + "§</tool_call>");
}

std::string qwen3_text(const ParsedReply& reply) {
  std::string text = "<think>\n" + reply.reasoning + "\n</think>\n\n" + reply.content;
  for (const auto& [name, arguments] : reply.calls) {
    text += "\n<tool_call>\n{\"name\": \"" + name + "\", \"arguments\": " + arguments + "}\n</tool_call>";
  }
  return text;
}

TEST(RoundTrip, RandomCallsComeBackHoweverTheStreamIsCut) {
  Maker maker;
  for (int round = 0; round < 120; ++round) {
    ParsedReply reply{"r" + maker.text(), "c" + maker.text()};
    std::vector<Tool> tools;
    for (size_t calls = 1 + maker.below(2); calls > 0; --calls) {
      Json definitions = Json::object();
      auto [arguments, schema] = maker.object(definitions, 0);
      schema["$defs"] = definitions;
      tools.push_back({.name = "tool" + std::to_string(calls), .parameters = schema});
      reply.calls.push_back({tools.back().name, arguments.dump()});
    }
    const auto shared = std::make_shared<const std::vector<Tool>>(tools);
    for (const Markup markup : {Markup::kMiniMaxM3, Markup::kQwen3}) {
      const ReplySyntax syntax{markup, markup, ReplyStart::kOpen, shared};
      const std::string text = markup == Markup::kQwen3 ? qwen3_text(reply) : m3_text(reply);
      ASSERT_EQ(ParsedReply::however_cut(syntax, text), reply) << text;
      ASSERT_EQ(ParsedReply::parse(syntax, text, [&] { return maker.below(20); }), reply) << text;
    }
  }
}

}  // namespace
}  // namespace dunlin
