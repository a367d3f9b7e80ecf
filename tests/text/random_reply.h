#pragma once

#include <filesystem>
#include <fstream>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "text/constraint_compiler.h"
#include "text/detokenizer.h"
#include "text/parsed_reply.h"

namespace dunlin {

constexpr TokenId kEnd = 256;

// The bytes, kEnd, the markers of both markups, and tokens that run across the seams of a grammar.
inline Tokenizer write_marked_tokenizer(const std::filesystem::path& folder) {
  Json vocab, added;
  for (char32_t byte = 0, stand_in = 256; byte < 256; ++byte) {
    std::string text;
    append_char(text, (byte > 32 && byte < 127) || (byte > 160 && byte != 173) ? byte : stand_in++);
    vocab[text] = byte;
  }
  const std::vector<std::string_view> tokens = {
      "<|end|>",      "<filename>", kM3Marker, "<mm:think>",   "</mm:think>", "<think>", "</think>", "<tool_call>",
      "</tool_call>", "</",         "/item",   ">\n",          ">x",          "\n\n",    "{\"",      "\",",
      "a\"}",         "\\n",        "é中",     "]<]minimax[>", "</mm:think",  "null",    "true",     "\"ab\""};
  for (const std::string_view token : tokens) {
    added.push_back(
        {{"id", kEnd + added.size()}, {"content", token}, {"special", added.size() < 2}, {"normalized", false}});
  }
  std::ofstream(folder / "tokenizer.json")
      << Json{{"added_tokens", added},
              {"pre_tokenizer", {{"type", "ByteLevel"}, {"add_prefix_space", false}}},
              {"decoder", {{"type", "ByteLevel"}}},
              {"model", {{"type", "BPE"}, {"merges", Json::array()}, {"vocab", vocab}}}};
  return Tokenizer::load(folder);
}

inline std::vector<TokenId> allowed_tokens(TokenConstraint& constraint, int vocab_size) {
  std::vector<uint32_t> mask((vocab_size + 31) / 32, ~0U);
  constraint.restrict_next(mask);
  std::vector<TokenId> tokens;
  for (TokenId token = 0; token < vocab_size; ++token) {
    if (mask[token / 32] >> (token % 32) & 1) tokens.push_back(token);
  }
  return tokens;
}

// Draws allowed tokens until <|end|>, and parses them as the server would. Nothing if the reply goes on for too long.
inline std::optional<ParsedReply> random_reply(const Tokenizer& tokenizer, TokenConstraint& constraint,
                                               const ReplySyntax& syntax, std::mt19937& random) {
  static constexpr std::string_view kTelling = "\"\\>[]{}-1";
  Detokenizer detokenizer(tokenizer, {});
  ReplyParser parser(syntax);
  std::vector<ReplyDelta> deltas;
  for (int step = 0; step < 2000; ++step) {
    std::vector<TokenId> tokens = allowed_tokens(constraint, tokenizer.vocab_size());
    if (random() % 2 == 0) {  // favours what ends things, or may be misread
      std::vector<TokenId> telling = tokens;
      std::erase_if(telling, [](TokenId token) {
        return token < kEnd && kTelling.find(static_cast<char>(token)) == kTelling.npos;
      });
      if (!telling.empty()) tokens = telling;
    }
    const TokenId token = tokens[random() % tokens.size()];
    if (tokenizer.token_bytes(token) == "<|end|>") {
      parser.push(detokenizer.finish(), deltas);
      parser.finish(deltas);
      return ParsedReply::join(deltas);
    }
    constraint.accept(token);
    parser.push(detokenizer.push(token, parser.in_tool_block()), deltas);
  }
  return std::nullopt;
}

}  // namespace dunlin
