#include <gmock/gmock.h>

#include <random>
#include <set>

#include "server/test_server.h"

namespace dunlin {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr TokenId kEos = 257;

struct Routes : testing::Test {
  TestServer server;
  void SetUp() override { server.load(); }

  Json choice(const Json& body) const { return server.complete(body).json()["choices"][0]; }
};

TEST(Health, FollowsTheLoadAndTheEngine) {
  TestServer server;
  EXPECT_EQ(server.connect().get("/health").status, 503);
  EXPECT_EQ(server.complete({{"prompt", "a"}}).status, 503);
  server.load();
  EXPECT_EQ(server.connect().get("/health").status, 200);
  server.engine->is_healthy = false;
  EXPECT_EQ(server.connect().get("/health").status, 503);
}

TEST(ApiKey, GuardsAllButTheProbes) {
  TestServer server({}, {"first", "second"});
  server.load();
  TestClient client = server.connect();
  for (const char* path : {"/health", "/ping"}) EXPECT_EQ(client.get(path).status, 200);
  for (const char* path : {"/v1/models", "/metrics", "/version", "/tokenize", "/nowhere"})
    EXPECT_EQ(client.get(path).status, 401);
  const auto status_with = [&](const std::string& value) {
    return client.get("/v1/models", "Authorization: " + value + "\r\n").status;
  };
  for (const char* wrong : {"Bearer", "Bearer firs", "Bearer first2", "Basic first", "first"})
    EXPECT_EQ(status_with(wrong), 401);
  for (const char* right : {"Bearer first", "bearer second"}) EXPECT_EQ(status_with(right), 200);
  EXPECT_EQ(client.get("/v1/models", "X-Api-Key: second\r\n").status, 200);
  EXPECT_EQ(client.get("/v1/models", "X-Api-Key: secon\r\n").status, 401);
}

TEST(Defaults, ComeFromTheModelUnlessTheRequestSays) {
  TestServer server;
  ModelCard card = TestServer::byte_model();
  card.defaults = {.eos_tokens = {7, 9000}, .temperature = 0.5, .top_p = 0.25, .top_k = 40};
  server.load(card);
  server.complete({{"prompt", "a"}, {"top_p", nullptr}, {"stop_token_ids", {9}}});
  server.complete({{"prompt", "a"}, {"temperature", 2}, {"top_k", -1}, {"stop_token_ids", {9}}, {"ignore_eos", true}});
  const SamplingParams plain = server.engine->submitted().at(0).sampling;
  EXPECT_EQ(std::tuple(plain.temperature, plain.top_p, plain.top_k), std::tuple(0.5, 0.25, 40));
  EXPECT_THAT(plain.stop_tokens, ElementsAre(7, 9, kEos));
  const SamplingParams own = server.engine->submitted().at(1).sampling;
  EXPECT_EQ(std::tuple(own.temperature, own.top_p, own.top_k), std::tuple(2, 0.25, 0));
  EXPECT_THAT(own.stop_tokens, ElementsAre(9));
}

TEST_F(Routes, NoTwoChoicesShareASeed) {
  for (const Json& seed : {Json(1), Json(2), Json(), Json()})
    server.complete({{"prompt", "a"}, {"n", 4}, {"seed", seed}});
  std::set<uint64_t> seeds;
  for (const Request& request : server.engine->submitted()) seeds.insert(request.sampling.seed);
  EXPECT_EQ(seeds.size(), 16);
}

TEST_F(Routes, AStopTokenIsCountedButNotShown) {
  const Json answer = server.complete({{"prompt", "abc"}, {"stop_token_ids", {int{'c'}}}}).json();
  EXPECT_EQ(answer["choices"][0]["text"], "ab");
  EXPECT_EQ(answer["choices"][0]["stop_reason"], int{'c'});
  EXPECT_EQ(answer["usage"]["completion_tokens"], 3);
  EXPECT_EQ(choice({{"prompt", "abc"}, {"stop_token_ids", {int{'c'}}}, {"include_stop_str_in_output", true}})["text"],
            "abc");

  const Json ended = choice({{"prompt", {97, kEos}}, {"skip_special_tokens", false}});
  EXPECT_EQ(ended["text"], "a");
  EXPECT_EQ(ended["finish_reason"], "stop");
  EXPECT_EQ(ended["stop_reason"], nullptr);
}

TEST_F(Routes, AStopStringEndsTheRequestInTheEngine) {
  const Json stopped = choice({{"prompt", "one two "}, {"stop", " tw"}, {"max_tokens", 90'000'000}});
  EXPECT_EQ(stopped["text"], "one");
  EXPECT_EQ(stopped["stop_reason"], " tw");
  EXPECT_TRUE(server.comes_to_run(0));
}

TEST_F(Routes, AStreamJoinsToTheWholeAnswerHoweverStepsCutIt) {
  const auto random_text = [](std::mt19937& random, size_t characters) {
    std::string text;
    while (characters-- > 0) text += std::array{"a", "b", "\"", "\n", "é", "語", "🐦"}[random() % 7];
    return text;
  };
  for (int seed = 0; seed < 60; ++seed) {
    std::mt19937 random(seed);
    Json body{{"prompt", random_text(random, 1 + random() % 12)},
              {"stop", {random_text(random, 2), random_text(random, 3)}},
              {"max_tokens", 1 + random() % 40},
              {"include_stop_str_in_output", random() % 2 == 0},
              {"return_token_ids", true}};
    server.engine->tokens_per_step = 1;
    const Json whole = choice(body);

    server.engine->tokens_per_step = 1 + static_cast<int>(random() % 6);
    body["stream"] = true;
    std::vector<std::string> events = server.complete(body).events();
    ASSERT_EQ(events.back(), "[DONE]");
    events.pop_back();
    std::string text;
    Json ids = Json::array();
    for (const std::string& event : events) {
      const Json piece = Json::parse(event)["choices"][0];
      text += piece["text"].get<std::string>();
      ids.insert(ids.end(), piece["token_ids"].begin(), piece["token_ids"].end());
      EXPECT_EQ(piece["finish_reason"], &event == &events.back() ? whole["finish_reason"] : Json()) << body;
    }
    EXPECT_EQ(text, whole["text"].get<std::string>()) << body;
    EXPECT_EQ(ids, whole["token_ids"]) << body;
  }
}

TEST_F(Routes, AnEngineErrorIsA500AndEndsTheOtherChoices) {
  const Answer answer = server.complete({{"prompt", {"?", "!"}}});
  EXPECT_EQ(answer.status, 500);
  EXPECT_EQ(answer.json()["error"]["message"], "no luck");
  EXPECT_TRUE(server.comes_to_run(0));
}

TEST_F(Routes, AnEngineErrorInAStreamIsAnEvent) {
  const auto events = server.complete({{"prompt", "?"}, {"stream", true}}).events();
  EXPECT_THAT(events, ElementsAre(HasSubstr(R"("text":"?")"), HasSubstr(R"({"error":{"message":"no luck")"), "[DONE]"));
}

ModelCard model_whose_prompt_is_the_message() {
  ModelCard card = TestServer::byte_model();
  card.chat_template = ChatTemplate::from_source("{{ messages[0].content }}", "the test's template");
  return card;
}

TEST(Responses, AnEngineErrorIsA500OrAFailedResponse) {
  TestServer server;
  server.load(model_whose_prompt_is_the_message());
  EXPECT_EQ(server.connect().post("/v1/responses", {{"input", "?"}}).status, 500);
  const std::string stream = server.connect().post("/v1/responses", {{"input", "?"}, {"stream", true}}).body;
  EXPECT_THAT(stream, HasSubstr(R"("status":"failed","error":{"code":"server_error","message":"no luck"})"));
  EXPECT_THAT(stream, testing::Not(HasSubstr(".done")));
}

TEST(Messages, AnEngineErrorIsA500OrEndsTheStream) {
  TestServer server;
  server.load(model_whose_prompt_is_the_message());
  Json body = Json::parse(R"({"max_tokens": 9, "messages": [{"role": "user", "content": "?"}]})");
  const std::string error = R"({"type":"error","error":{"type":"api_error","message":"no luck"}})";
  const Answer whole = server.connect().post("/v1/messages", body);
  EXPECT_EQ(whole.status, 500);
  EXPECT_EQ(whole.body, error);
  body["stream"] = true;
  EXPECT_THAT(server.connect().post("/v1/messages", body).body,
              testing::EndsWith("\"?\"}}\n\nevent: error\ndata: " + error + "\n\n"));
}

TEST_F(Routes, OneBadPromptStartsNoneOfItsBatch) {
  EXPECT_EQ(server.complete({{"prompt", {"fine", ""}}}).status, 400);
  EXPECT_TRUE(server.engine->submitted().empty());
}

}  // namespace
}  // namespace dunlin
