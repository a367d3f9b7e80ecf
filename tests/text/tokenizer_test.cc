#include "text/tokenizer.h"

#include <thread>

#include "base/json.h"
#include "text/model_folder.h"

namespace dunlin {
namespace {

using testing::ElementsAre;

constexpr const char* kSmall = R"({
  "added_tokens": [{"id": 9, "content": "<s>", "special": true}, {"id": 10, "content": "<s>>", "normalized": false}],
  "normalizer": {"type": "NFC"},
  "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
  "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [9]}},
                     "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
  "decoder": {"type": "ByteLevel"},
  "model": {"type": "BPE", "merges": ["b c", ["a", "b"], "a a", "Ġ Ġ"],
            "vocab": {"a": 0, "b": 1, "c": 2, "Ġ": 3, "bc": 4, "ab": 5, "aa": 6, "abc": 7, "ĠĠ": 8}}})";

Tokenizer load_small(const std::string& patch = "{}", const std::string& config = "{}") {
  Json file = Json::parse(kSmall);
  file.merge_patch(Json::parse(patch));
  const ModelFolder folder;
  folder.write("tokenizer.json", "\xEF\xBB\xBF" + file.dump() + "\r\n");
  folder.write("tokenizer_config.json", config);
  return Tokenizer::load(folder.path());
}

TEST(Tokenizer, MergesByRankAndThenFromTheLeft) {
  const Tokenizer tokenizer = load_small();
  EXPECT_THAT(tokenizer.encode("abc abc", false), ElementsAre(0, 4, 3, 0, 4));
  EXPECT_THAT(tokenizer.encode("aaa", false), ElementsAre(6, 0));
  EXPECT_THAT(load_small(R"({"model": {"ignore_merges": true}})").encode("abc", false), ElementsAre(7));
}

TEST(Tokenizer, CutsOutTheLongestAddedToken) {
  const Tokenizer tokenizer = load_small("{}", R"({"eos_token": "<s>"})");
  EXPECT_THAT(tokenizer.encode("a<s>>b<s>", true), ElementsAre(9, 0, 10, 1, 9));
  EXPECT_EQ(tokenizer.decode(std::vector{9, 0, 10, -1, 11, 3}, true), "a<s>> ");
  EXPECT_EQ(tokenizer.eos_token(), 9);
  EXPECT_EQ(tokenizer.added_token("<s>>"), 10);
  EXPECT_EQ(tokenizer.added_token("a"), std::nullopt);
  EXPECT_EQ(tokenizer.base_vocab_size(), 9);
  EXPECT_EQ(tokenizer.vocab_size(), 11);
}

// A quadratic step anywhere would take hours.
TEST(Tokenizer, EncodesLongRuns) {
  const Tokenizer tokenizer = load_small();
  constexpr size_t kLength = 1'000'000;
  EXPECT_TRUE(tokenizer.encode(std::string(kLength, 'a'), false) == std::vector(kLength / 2, 6));
  EXPECT_TRUE(tokenizer.encode(std::string(kLength, ' '), false) == std::vector(kLength / 2, 8));
  std::string marks = "c";
  while (marks.size() < kLength) marks += "\u0300\u0316";
  EXPECT_THAT(tokenizer.encode(marks, false), ElementsAre(2));
}

TEST(Tokenizer, EncodesFromManyThreads) {
  const Tokenizer tokenizer = load_small();
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 200; ++i) EXPECT_THAT(tokenizer.encode("ab<s>bc\u0316", false), ElementsAre(5, 9, 4));
    });
  }
}

TEST(Tokenizer, RefusesByName) {
  const auto split = [](const std::string& regex, const std::string& behavior = "Isolated") {
    const Json stage{{"type", "Split"}, {"pattern", {{"Regex", regex}}}, {"behavior", behavior}};
    return R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [)" + stage.dump() +
           R"(, {"type": "ByteLevel"}]}})";
  };
  const std::pair<std::string, std::string> cases[] = {
      {R"({"model": {"type": "Unigram"}})", "tokenizer.json: the model Unigram is not supported"},
      {R"({"model": {"byte_fallback": true}})", "byte_fallback"},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"model": {"unk_token": "a"}})", "unk_token"},
      {R"({"model": {"merges": ["c c"]}})", "not in the vocabulary"},
      {R"({"model": {"merges": ["cc"]}})", "two parts"},
      {R"({"model": {"vocab": {"b": 0}}})", "two tokens have the id 0"},
      {R"({"model": {"vocab": {"b": -1}}})", "token id"},
      {R"({"model": {"vocab": {"b": 4000000000}}})", "token id"},
      {R"({"model": null})", "tokenizer.json is malformed"},
      {R"({"normalizer": {"type": "NFKC"}})", "NFKC"},
      {R"({"pre_tokenizer": {"type": "Metaspace"}})", "Metaspace"},
      {R"({"pre_tokenizer": {"add_prefix_space": true}})", "add_prefix_space"},
      {R"({"pre_tokenizer": null})", "ByteLevel"},
      {R"({"post_processor": {"type": "RobertaProcessing"}})", "RobertaProcessing"},
      {R"({"decoder": {"type": "WordPiece"}})", "WordPiece"},
      {R"({"added_tokens": [{"id": 20, "content": "<s>"}]})", "without gaps"},
      {R"({"added_tokens": [{"id": 9, "content": ""}]})", "no text"},
      {split("a", "MergedWithNext"), "MergedWithNext"},
      {split(R"(\p{Han})"), R"(\p{Han})"},
      {split("[a&&b]"), "&&"},
      {split("a*"), "can match no text"},
      {split("(a"), "regular expression is wrong"}};
  for (const auto& [patch, message] : cases) EXPECT_THAT([&] { load_small(patch); }, fails_with(message)) << patch;
  EXPECT_THAT([] { load_small("{}", R"({"split_special_tokens": true})"); }, fails_with("split_special_tokens"));
  EXPECT_THAT([] { load_small("{}", "{"); }, fails_with("tokenizer_config.json"));
  EXPECT_THAT([] { Tokenizer::load(ModelFolder().path()); }, fails_with("tokenizer.json"));
  EXPECT_THAT([] { Tokenizer::bytes().encode("a\xC3", false); }, fails_with("UTF-8 at byte 1"));
}

TEST(Tokenizer, BuiltInOneHasAnIdForEachByte) {
  const Tokenizer tokenizer = Tokenizer::bytes();
  EXPECT_THAT(tokenizer.encode("<|start|>é\n<|end|>", true), ElementsAre(256, 0xC3, 0xA9, '\n', 257));
  EXPECT_EQ(tokenizer.decode(std::vector{256, 0xC3, 319, 0xA9, 0xE2, 0x82, 0}, false),
            std::string("<|start|>é\uFFFD") + '\0');
  EXPECT_EQ(tokenizer.eos_token(), 257);
}

}  // namespace
}  // namespace dunlin
