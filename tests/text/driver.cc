// Lets the differential tests call the text library: one JSON request a line in, one JSON answer a line out.
#include <iostream>
#include <map>
#include <string>

#include "base/error.h"
#include "base/json.h"
#include "text/chat_template.h"
#include "text/detokenizer.h"
#include "text/nfc.h"
#include "text/parsed_reply.h"
#include "text/random_reply.h"
#include "text/tokenizer.h"

namespace dunlin {
namespace {

const Tokenizer& tokenizer(const std::string& folder) {
  static std::map<std::string, Tokenizer> loaded;
  if (!loaded.contains(folder)) loaded.emplace(folder, Tokenizer::load(folder));
  return loaded.at(folder);
}

Json describe(const ParsedReply& reply) {
  Json calls = Json::array();
  for (const auto& [name, arguments] : reply.calls) calls.push_back(Json::array({name, arguments}));
  return {{"reasoning", reply.reasoning}, {"content", reply.content}, {"calls", calls}};
}

Json parse_m3_reply(const Json& request, const Tokenizer& vocabulary, const std::string& text) {
  const std::map<std::string, ReplyStart> starts = {
      {"open", ReplyStart::kOpen}, {"reasoning", ReplyStart::kReasoning}, {"content", ReplyStart::kContent}};
  auto tools = std::make_shared<std::vector<Tool>>();
  for (const Json& tool : request.at("tools")) tools->push_back({tool.at("name"), {}, tool.at("parameters"), {}});
  const ReplySyntax syntax{Markup::kMiniMaxM3, Markup::kMiniMaxM3, starts.at(request.at("start")), tools};

  Detokenizer detokenizer(vocabulary, {});
  ReplyParser parser(syntax);
  std::vector<ReplyDelta> deltas;
  for (const TokenId token : vocabulary.encode(text, false)) {
    parser.push(detokenizer.push(token, parser.in_tool_block()), deltas);
  }
  parser.push(detokenizer.finish(), deltas);
  parser.finish(deltas);
  return {{"as_text", describe(ParsedReply::however_cut(syntax, text))},
          {"as_tokens", describe(ParsedReply::join(deltas))}};
}

// The finished ones of `count` random replies to a schema, as content or as the parameters of a forced, strict tool.
Json random_replies(const Json& request, const std::string& scratch_folder) {
  static const Tokenizer vocabulary = write_marked_tokenizer(scratch_folder);
  static const ConstraintCompiler compiler(vocabulary, vocabulary.vocab_size());
  const Markup markup = request.at("form") == "qwen3" ? Markup::kQwen3 : Markup::kMiniMaxM3;
  const std::vector<Tool> tools = {{"f", {}, request.at("schema"), true}};
  const ReplySyntax syntax{markup, markup, ReplyStart::kOpen, std::make_shared<const std::vector<Tool>>(tools)};
  ReplyRules rules{.tool_choice = ToolChoice::kRequired};
  if (request.at("form") == "content") {
    rules = {{ContentFormat::Kind::kJsonSchema, request.at("schema").dump()}, ToolChoice::kNone};
  }
  const ConstraintFactory make = compiler.compile(rules, syntax, {kEnd});
  std::mt19937 random(1);
  Json replies = Json::array();
  for (int count = request.at("count"); count > 0; --count) {
    const std::optional<ParsedReply> reply = random_reply(vocabulary, *make(), syntax, random);
    if (!reply) continue;
    replies.push_back(describe(*reply));
    replies.back()["dropped"] = reply->dropped.size();
  }
  return replies;
}

Json answer(const Json& request) {
  const std::string call = request.at("call"), folder = request.value("folder", ""), text = request.value("text", "");
  const bool special = request.value("special", false);
  if (call == "encode") return tokenizer(folder).encode(text, special);
  if (call == "decode") return tokenizer(folder).decode(request.at("ids").get<std::vector<TokenId>>(), !special);
  if (call == "describe") {
    const Tokenizer& described = tokenizer(folder);
    return {described.base_vocab_size(), described.vocab_size(), described.eos_token().value_or(-1)};
  }
  if (call == "parse_reply") return parse_m3_reply(request, tokenizer(folder), text);
  if (call == "random_replies") return random_replies(request, folder);
  if (call == "nfc") {
    std::string buffer;
    return to_nfc(text, buffer);
  }
  const ChatTemplate chat =
      folder.empty() ? ChatTemplate::from_source(text, "test") : ChatTemplate::load(folder).value();
  return chat.render(request.at("variables"), request.value("continue_final_message", false));
}

}  // namespace
}  // namespace dunlin

int main() {  // NOLINT(bugprone-exception-escape): a crash fails the test
  std::ios::sync_with_stdio(false);
  for (std::string line; std::getline(std::cin, line);) {
    dunlin::Json reply;
    try {
      reply["result"] = dunlin::answer(dunlin::Json::parse(line));
    } catch (const dunlin::Error& error) {
      reply = {{"error", error.what()}};
    }
    std::cout << reply << '\n' << std::flush;
  }
}
