#include "server/request_json.h"

#include <gmock/gmock.h>

#include <random>

#include "base/json.h"
#include "server/api_error.h"

namespace dunlin {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// Few key names, so that objects repeat some.
std::string random_json(std::mt19937& random, int depth, bool object) {
  constexpr std::array kLeaves{"null", "true", "-3", "18446744073709551615", "1.5e3", R"("a\u00e9\n")"};
  std::string text;
  for (size_t members = random() % 5; members > 0; --members) {
    if (!text.empty()) text += ',';
    if (object) text += fmt::format(R"("k{}":)", random() % 4);
    text += depth > 0 && random() % 2 == 0 ? random_json(random, depth - 1, random() % 2 == 0)
                                           : kLeaves[random() % kLeaves.size()];
  }
  return object ? "{" + text + "}" : "[" + text + "]";
}

TEST(RequestJson, ReadsWhatTheLibraryReads) {
  for (int seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    const std::string text = random_json(random, 4, true);
    EXPECT_EQ(parse_request_json("\xEF\xBB\xBF" + text + "\r\n").dump(), Json::parse(text).dump()) << text;
  }
}

TEST(RequestJson, StopsAtTheDepthLimit) {
  const auto nested = [](size_t depth) {
    return R"({"a":)" + std::string(depth - 1, '[') + std::string(depth - 1, ']') + "}";
  };
  EXPECT_NO_THROW(parse_request_json(nested(kMaxJsonDepth)));
  EXPECT_THAT([&] { parse_request_json(nested(kMaxJsonDepth + 1)); }, ThrowsMessage<ApiError>(HasSubstr("128 levels")));
}

TEST(RequestJson, AnErrorNamesTheWholePath) {
  const Json body = parse_request_json(R"({"a": [{"b": [1, 2.0, 2.5]}]})");
  EXPECT_THAT([&] { Field(body)["a"].items(1)[0]["b"].token_ids(10); },
              ThrowsMessage<ApiError>("`a[0].b[2]` must be a token id from 0 to 9, not 2.5"));
}

}  // namespace
}  // namespace dunlin
