#include "text/detokenizer.h"

#include <random>

#include "base/json.h"
#include "text/model_folder.h"
#include "text/utf8.h"

namespace dunlin {
namespace {

using testing::ElementsAre;

// What each byte releases, and then what the end does.
std::vector<std::string> pieces(std::string_view bytes, DetokenizerOptions options) {
  Detokenizer detokenizer(Tokenizer::bytes(), std::move(options));
  std::vector<std::string> out;
  for (const char byte : bytes) out.push_back(detokenizer.push(static_cast<uint8_t>(byte)));
  out.push_back(detokenizer.finish());
  return out;
}

TEST(Detokenizer, HoldsBackOnlyAnUnfinishedCharacter) {
  EXPECT_THAT(pieces("a€\xFF\xE2", {}), ElementsAre("a", "", "", "€", "\uFFFD", "", "\uFFFD"));
  EXPECT_THAT(pieces("\xED\xA0", {}), ElementsAre("", "\uFFFD\uFFFD", ""));
}

TEST(Detokenizer, HoldsBackOnlyWhatMayBecomeAStopString) {
  EXPECT_THAT(pieces("aaaca", {.stop = {"aab"}}), ElementsAre("", "", "a", "aac", "", "a"));
  EXPECT_THAT(pieces("xabc", {.stop = {"ab"}}), ElementsAre("x", "", "", "", ""));
  EXPECT_THAT(pieces("xabc", {.stop = {"ab"}, .include_stop_string = true}), ElementsAre("x", "a", "b", "", ""));
}

TEST(Detokenizer, DoesNotStopWithinMinTokens) {
  EXPECT_THAT(pieces("aaa", {.stop = {"a"}, .min_tokens = 2}), ElementsAre("a", "a", "", ""));
}

TEST(Detokenizer, RefusesAStopStringThatIsNotText) {
  EXPECT_THAT([] { pieces("", {.stop = {""}}); }, fails_with("empty"));
  EXPECT_THAT([] { pieces("", {.stop = {"\xA9"}}); }, fails_with("UTF-8"));
}

// Tokens that cut through characters: Ã© spells é, and âĤ¬ spells €.
Tokenizer ragged_tokenizer() {
  Json file = Json::parse(R"({"pre_tokenizer": {"type": "ByteLevel"}, "decoder": {"type": "ByteLevel"},
                              "added_tokens": [{"id": 0, "content": "bb", "special": true}], "model": {"merges": []}})");
  int id = 0;
  for (const char* token : {"bb", "a", "b", "ab", "aab", "Ã", "©", "Ã©a", "©b", "aâ", "Ĥ", "¬Ã", "Ĥ¬", "ÿ"}) {
    file["model"]["vocab"][token] = id++;
  }
  const ModelFolder folder;
  folder.write("tokenizer.json", file.dump());
  return Tokenizer::load(folder.path());
}

// The whole decode, cut at the stop string that ends first after `from`.
std::pair<std::string, std::optional<std::string>> cut_at_stop(const std::string& whole, size_t from,
                                                               const DetokenizerOptions& options) {
  for (size_t end = from + 1; end <= whole.size(); ++end) {
    for (size_t start = 0; start < end; ++start) {
      const std::string part = whole.substr(start, end - start);
      if (std::ranges::count(options.stop, part))
        return {whole.substr(0, options.include_stop_string ? end : start), part};
    }
  }
  return {whole, std::nullopt};
}

TEST(Detokenizer, JoinedPiecesEqualTheWholeDecode) {
  const Tokenizer tokenizer = ragged_tokenizer();
  const std::string letters[] = {"a", "a", "b", "é", "€", "\uFFFD"};
  std::mt19937 random(1);
  int stopped = 0;
  for (int round = 0; round < 5000; ++round) {
    std::vector<TokenId> ids(random() % 14);
    for (TokenId& id : ids) id = random() % (tokenizer.vocab_size() + 1);
    DetokenizerOptions options{.stop = std::vector<std::string>(random() % 3),
                               .include_stop_string = random() % 2 == 0,
                               .min_tokens = static_cast<int>(random() % (ids.size() / 2 + 1)),
                               .skip_special_tokens = random() % 2 == 0};
    for (std::string& stop : options.stop) {
      for (int length = 1 + random() % 4; length > 0; --length) stop += letters[random() % std::size(letters)];
    }

    Detokenizer detokenizer(tokenizer, options),
        without_stops(tokenizer, {.skip_special_tokens = options.skip_special_tokens});
    std::string joined;
    size_t unchecked = 0;
    for (int i = 0; i < std::ssize(ids); ++i) {
      const std::string piece = detokenizer.push(ids[i]);
      ASSERT_EQ(valid_utf8_prefix(piece), piece.size());
      joined += piece;
      if (i < options.min_tokens) unchecked += without_stops.push(ids[i]).size();
    }
    joined += detokenizer.finish();
    ASSERT_EQ(std::pair(joined, detokenizer.stopped_by()),
              cut_at_stop(tokenizer.decode(ids, *options.skip_special_tokens), unchecked, options))
        << "round " << round;
    stopped += detokenizer.stopped_by().has_value();
  }
  EXPECT_GT(stopped, 500);
}

}  // namespace
}  // namespace dunlin
