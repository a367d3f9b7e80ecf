#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

// How a model marks up its replies. The parser reads by this, and grammars write by it.
namespace dunlin {

enum class Markup : uint8_t { kNone, kMiniMaxM3, kQwen3 };

// M3's reply has structure only after this token.
constexpr std::string_view kM3Marker = "]<]minimax[>[";

struct ThinkTags {
  std::string_view open;
  std::string_view close;
};

constexpr ThinkTags think_tags(Markup markup) {
  if (markup == Markup::kNone) return {};
  return markup == Markup::kMiniMaxM3 ? ThinkTags{"<mm:think>", "</mm:think>"} : ThinkTags{"<think>", "</think>"};
}

// Where the prompt leaves off. An open reply may start with either think tag, or with content.
enum class ReplyStart : uint8_t { kOpen, kReasoning, kContent };

struct Tool {
  std::string name;
  std::optional<std::string> description;
  Json parameters;  // a JSON schema, or null
  std::optional<bool> strict;
};

struct ReplySyntax {
  Markup reasoning = Markup::kNone;
  Markup calls = Markup::kNone;
  ReplyStart start = ReplyStart::kContent;
  std::shared_ptr<const std::vector<Tool>> tools;  // may be null
};

}  // namespace dunlin
