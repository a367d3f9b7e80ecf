#include <gmock/gmock.h>

#include <optional>
#include <random>

#include "base/error.h"
#include "server/test_server.h"

namespace dunlin {
namespace {

using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;

constexpr std::string_view kRoute = "/v1/completions";
constexpr std::string_view kShortBody = R"({"prompt": "abc", "max_tokens": 5})";

std::string text_of(const Answer& answer) { return answer.json()["choices"][0]["text"]; }

std::string endless_request(std::string_view prompt, bool stream, int choices = 1) {
  return post_request(kRoute,
                      Json{{"prompt", prompt}, {"max_tokens", 90'000'000}, {"stream", stream}, {"n", choices}}.dump());
}

struct Connections : testing::Test {
  TestServer server;
  void SetUp() override { server.load(); }
};

TEST_F(Connections, OneConnectionCarriesPipelinedRequestsInOrder) {
  TestClient client = server.connect();
  client.send(post_request(kRoute, R"({"prompt": "x", "max_tokens": 50, "stream": true})") + post_request(kRoute, "{") +
              post_request(kRoute, kShortBody));
  EXPECT_EQ(client.read_answer().events().size(), 51);
  EXPECT_EQ(client.read_answer().status, 400);
  EXPECT_EQ(text_of(client.read_answer()), "abcab");
}

TEST_F(Connections, ARequestMayComeByteByByteAndInChunks) {
  TestClient client = server.connect();
  const std::string request =
      fmt::format("POST {}?a=b HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n5\r\n{}\r\n{:x}\r\n{}\r\n0\r\n\r\n",
                  kRoute, kShortBody.substr(0, 5), kShortBody.size() - 5, kShortBody.substr(5));
  for (const char byte : request) {
    client.send({&byte, 1});
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  EXPECT_EQ(text_of(client.read_answer()), "abcab");
}

TEST_F(Connections, ExpectContinueIsAnsweredBeforeTheBody) {
  TestClient client = server.connect();
  client.send(
      fmt::format("POST {} HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: {}\r\n\r\n", kRoute, kShortBody.size()));
  EXPECT_EQ(client.read_through("\r\n\r\n"), "HTTP/1.1 100 Continue\r\n\r\n");
  client.send(kShortBody);
  EXPECT_EQ(text_of(client.read_answer()), "abcab");
}

TEST_F(Connections, AnOldClientGetsAStreamWithoutChunks) {
  TestClient client = server.connect();
  std::string request = post_request(kRoute, R"({"prompt": "x", "stream": true})");
  client.send(request.replace(request.find("1.1"), 3, "1.0"));
  EXPECT_THAT(client.read_through("\r\n\r\n"), Not(HasSubstr("chunked")));
  EXPECT_EQ(Answer{.body = client.read_to_end()}.events().size(), 17);
}

TEST_F(Connections, HeadGetsNoBody) {
  TestClient client = server.connect();
  client.send("HEAD /version HTTP/1.1\r\nConnection: close\r\n\r\n");
  EXPECT_THAT(client.read_to_end(), EndsWith("\r\n\r\n"));
}

TEST_F(Connections, ADisconnectCancelsEveryChoiceWhetherOrNotAnythingWasSent) {
  for (const bool stream : {false, true}) {
    for (const std::string_view prompt : {"running", "!stalled"}) {
      {
        const TestClient client = server.connect();
        client.send(endless_request(prompt, stream, 3));
        ASSERT_TRUE(server.comes_to_run(3));
      }
      ASSERT_TRUE(server.comes_to_run(0)) << prompt << ", stream " << stream;
    }
  }
  EXPECT_THAT(server.connect().get("/metrics").body, HasSubstr("finished_reason=\"abort\"} 12\n"));
}

TEST_F(Connections, ADisconnectBeforeTheRequestStartsCancelsIt) {
  for (int i = 0; i < 20; ++i) server.connect().send(endless_request("!stalled", i % 2 == 0));
  ASSERT_TRUE(eventually([&] { return server.engine->submitted().size() == 20; }));
  EXPECT_TRUE(server.comes_to_run(0));
}

// Each client mixes whole, streamed, abandoned and bad requests, and checks that every reply is its own.
TEST_F(Connections, ManyClientsEachGetTheirOwnReplies) {
  const auto run_client = [&](int number) {
    std::mt19937 random(number);
    TestClient client = server.connect();
    for (int turn = 0; turn < 6; ++turn) {
      const std::string prompt = fmt::format("client {} turn {};", number, turn);
      if (random() % 3 == 0) server.connect().send(endless_request(prompt, random() % 2 == 0));
      if (random() % 3 == 0) {
        EXPECT_EQ(client.post(kRoute, {{"prompt", 5}}).status, 400);
      }
      const bool stream = random() % 2 == 0;
      const Answer answer = client.post(kRoute, {{"prompt", prompt},
                                                 {"max_tokens", 2 * prompt.size()},
                                                 {"stream", stream},
                                                 {"return_token_ids", random() % 2 == 0}});
      std::string text = stream ? "" : text_of(answer);
      for (const std::string& event : stream ? answer.events() : std::vector<std::string>()) {
        if (event != "[DONE]") text += text_of({.body = event});
      }
      EXPECT_EQ(text, prompt + prompt);
    }
  };
  std::vector<std::jthread> clients(48);
  for (size_t number = 0; number < clients.size(); ++number) clients[number] = std::jthread(run_client, number);
  clients.clear();
  EXPECT_TRUE(server.comes_to_run(0));
}

TEST(ConnectionLimits, AReaderThatFallsBehindIsDroppedAndDelaysNobody) {
  TestServer server({.unsent_bytes = 1 << 16});
  server.load();
  server.engine->tokens_per_step = 200;
  TestClient sleeper = server.connect();
  sleeper.send(endless_request("\x01", true));  // six bytes in JSON, to fill the socket sooner
  sleeper.read_through("data: ");
  do {
    ASSERT_EQ(text_of(server.complete(Json::parse(kShortBody))), "abcab");
  } while (server.engine->stats().running > 0);
  EXPECT_THAT(sleeper.read_to_end(), Not(HasSubstr("[DONE]")));
}

TEST(ConnectionLimits, AnIdleClientIsDroppedButNotOneThatWaitsForTheModel) {
  TestServer server({.idle_time = std::chrono::milliseconds(500)});
  server.load();
  const TestClient waiting = server.connect();
  waiting.send(endless_request("!stalled", true));
  ASSERT_TRUE(server.comes_to_run(1));
  TestClient idle = server.connect();
  idle.send("POST /v1/comp");
  EXPECT_EQ(idle.read_to_end(), "");
  EXPECT_EQ(server.engine->stats().running, 1);
}

TEST(ConnectionLimits, WhatIsTooLargeOrNotHttpGetsAnErrorAndTheConnectionEnds) {
  TestServer server({.header_bytes = 1024, .body_bytes = 4096});
  server.load();
  const std::map<int, std::string> requests{{413, post_request(kRoute, std::string(1 << 20, ' '))},
                                            {431, "GET /health HTTP/1.1\r\nA: " + std::string(2000, 'a') + "\r\n\r\n"},
                                            {400, "\x16\x03\x01 hello\r\n\r\n"}};
  for (const auto& [status, request] : requests) {
    TestClient client = server.connect();
    client.send(request);
    const Answer answer = client.read_answer();
    EXPECT_EQ(answer.status, status);
    EXPECT_EQ(answer.json()["error"]["code"], status);
    EXPECT_EQ(client.read_to_end(), "");
  }
}

TEST(Shutdown, EndsRequestsInFlight) {
  std::optional<TestServer> server(std::in_place);
  server->load();
  TestClient streaming = server->connect();
  TestClient waiting = server->connect();
  streaming.send(endless_request("running", true));
  waiting.send(endless_request("!stalled", false));
  ASSERT_TRUE(server->comes_to_run(2));
  server.reset();
  EXPECT_THAT(streaming.read_to_end(), Not(HasSubstr("[DONE]")));
  EXPECT_EQ(waiting.read_to_end(), "");
}

}  // namespace
}  // namespace dunlin
