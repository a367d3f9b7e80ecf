#include "server/openai_logprobs.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "server/request_json.h"

namespace dunlin {
namespace {

// JSON has no infinity. OpenAI writes this instead.
float finite(float logprob) { return std::fmax(logprob, -9999.0F); }

std::span<const TokenLogprob> likeliest(const ScoredToken& token, int top) {
  return std::span(token.top).first(std::min<size_t>(token.top.size(), top));
}

size_t count_characters(std::string_view utf8) {
  return std::ranges::count_if(utf8, [](char byte) { return (byte & 0xC0) != 0x80; });
}

void append_item(std::string& list, std::string_view item) {
  if (!list.empty()) list += ',';
  list += item;
}

}  // namespace

std::string LogprobWriter::text_of(TokenId token) const {
  return as_ids_ ? fmt::format("token_id:{}", token) : tokenizer_->decode({&token, 1}, false);
}

std::string LogprobWriter::completion(std::span<const TokenId> unscored, std::span<const ScoredToken> tokens, int top,
                                      size_t& text_offset) const {
  std::string texts, offsets, logprobs, alternatives;
  const auto add = [&](TokenId token, std::string_view logprob, std::string_view choices) {
    const std::string text = text_of(token);
    append_item(texts, json_quoted(text));
    append_item(offsets, std::to_string(text_offset));
    append_item(logprobs, logprob);
    append_item(alternatives, choices);
    text_offset += count_characters(text);
  };
  for (const TokenId token : unscored) add(token, "null", "null");
  for (const ScoredToken& token : tokens) {
    // Parts of characters all read alike, and an object has room for only the likeliest of them.
    std::vector<std::string> listed;
    std::string members;
    const auto list = [&](TokenId id, float logprob) {
      std::string key = json_quoted(text_of(id));
      if (std::ranges::find(listed, key) != listed.end()) return;
      append_item(members, fmt::format("{}:{}", key, finite(logprob)));
      listed.push_back(std::move(key));
    };
    for (const TokenLogprob& other : likeliest(token, top)) list(other.token, other.logprob);
    list(token.token, token.logprob);
    add(token.token, fmt::format("{}", finite(token.logprob)), "{" + members + "}");
  }
  return fmt::format(R"({{"text_offset":[{}],"token_logprobs":[{}],"tokens":[{}],"top_logprobs":[{}]}})", offsets,
                     logprobs, texts, alternatives);
}

std::string LogprobWriter::chat_fields(TokenId token, float logprob) const {
  const std::string_view bytes = tokenizer_->token_bytes(token);
  return fmt::format(R"("token":{},"logprob":{},"bytes":[{}])", json_quoted(text_of(token)), finite(logprob),
                     fmt::join(std::vector<uint8_t>(bytes.begin(), bytes.end()), ","));
}

std::string LogprobWriter::chat(std::span<const ScoredToken> tokens, int top) const {
  std::string content;
  for (const ScoredToken& token : tokens) {
    std::string others;
    for (const TokenLogprob& other : likeliest(token, top)) {
      append_item(others, "{" + chat_fields(other.token, other.logprob) + "}");
    }
    append_item(content, fmt::format(R"({{{},"top_logprobs":[{}]}})", chat_fields(token.token, token.logprob), others));
  }
  return R"({"content":[)" + content + "]}";
}

std::string LogprobWriter::prompt(std::span<const ScoredToken> tokens, int top) const {
  const auto member = [&](TokenId id, float logprob, int rank) {
    return fmt::format(R"("{}":{{"logprob":{},"rank":{},"decoded_token":{}}})", id, finite(logprob), rank,
                       tokenizer_ ? json_quoted(tokenizer_->decode({&id, 1}, false)) : "null");
  };
  std::string list = "[null";
  for (const ScoredToken& token : tokens) {
    list += ",{" + member(token.token, token.logprob, token.rank);
    int rank = 0;
    for (const TokenLogprob& other : likeliest(token, top)) {
      ++rank;
      if (other.token != token.token) list += "," + member(other.token, other.logprob, rank);
    }
    list += '}';
  }
  list += ']';
  return list;
}

}  // namespace dunlin
