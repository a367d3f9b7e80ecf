#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "base/json.h"
#include "server/api.h"

namespace dunlin {

// Waits for what another thread must bring about. False if it never happens.
bool eventually(const std::function<bool()>& condition);

// An engine on a thread of its own, which repeats each prompt's tokens in a circle. The first token of a prompt can ask
// for more: kStall never gets an update, and kFail fails after one.
class ParrotEngine : public Generator {
 public:
  static constexpr TokenId kStall = '!';
  static constexpr TokenId kFail = '?';

  ParrotEngine();

  const EngineLimits& limits() const override { return limits_; }
  RequestId submit(Request request, UpdateSink sink) override;
  void cancel(RequestId id) override;
  EngineStats stats() const override;
  bool healthy() const override { return is_healthy; }

  std::vector<Request> submitted() const;

  std::atomic<bool> is_healthy = true;
  std::atomic<int> tokens_per_step = 1;

 private:
  struct Sequence {
    Request request;
    UpdateSink sink;
    int generated = 0;
  };

  Update advance(Sequence& sequence) const;
  bool step();

  const EngineLimits limits_{.vocab_size = 320, .max_model_len = 100'000'000, .pages = 10};
  mutable std::mutex mutex_;
  std::vector<Request> submitted_;
  std::map<RequestId, Sequence> running_;
  std::jthread thread_;
};

struct Answer {
  int status = 0;
  std::string head;
  std::string body;  // without its chunk framing

  Json json() const { return Json::parse(body); }
  std::vector<std::string> events() const;  // what follows each "data: "
};

// A blocking connection to a port on loopback. It throws where the server is silent for too long, or hangs up early.
class TestClient {
 public:
  explicit TestClient(int port);
  TestClient(const TestClient&) = delete;
  ~TestClient();

  void send(std::string_view bytes) const;
  std::string read_through(std::string_view delimiter);
  std::string read_to_end();
  Answer read_answer();

  Answer get(std::string_view path, std::string_view fields = "");
  Answer post(std::string_view path, const Json& body);

 private:
  bool receive();
  std::string read(size_t size);

  int socket_;
  std::string received_;
};

std::string post_request(std::string_view path, std::string_view body);

// The whole server, on a ParrotEngine and the byte tokenizer.
struct TestServer {
  explicit TestServer(HttpLimits limits = {}, const std::vector<std::string>& api_keys = {});

  void load(ModelCard card = byte_model());
  TestClient connect() const { return TestClient(http.port()); }
  Answer complete(const Json& body) const { return connect().post("/v1/completions", body); }
  bool comes_to_run(int sequences) const;

  static ModelCard byte_model();

  HttpServer http;
  Api api;
  ParrotEngine* engine = nullptr;
};

}  // namespace dunlin
