#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>

// What the routes see of HTTP. Beast and Asio stay behind this header, as they are slow to compile.
namespace dunlin {

struct HttpLimits {
  size_t header_bytes = size_t{64} << 10;
  size_t body_bytes = size_t{64} << 20;
  size_t unsent_bytes = size_t{16} << 20;  // a stream whose reader falls further behind is dropped
  // For a client that owes us a request, or has stopped reading. Waiting for the model does not count.
  std::chrono::milliseconds idle_time = std::chrono::minutes(10);
  std::chrono::milliseconds silent_time = std::chrono::seconds(5);
};

struct IncomingRequest {
  std::string method;
  std::string path;  // without the query
  std::string authorization;
  std::string api_key;  // the field x-api-key
  std::string body;
  std::chrono::steady_clock::time_point received;
};

struct HttpResponse {
  int status = 200;
  std::string body;
  std::string content_type = "application/json";
  std::string fields;  // more lines for the head, each ending in CRLF
};

// The way back to one request's client. Every method is safe from any thread and never blocks. Once the answer has
// ended or the client has gone, writing does nothing.
class Responder {
 public:
  virtual ~Responder() = default;

  virtual void respond(HttpResponse response) = 0;

  // Sends server-sent events. The first call also sends the head, even with no events.
  virtual void stream(std::string events, bool last) = 0;

  // Repeats `event` whenever the stream has been silent for HttpLimits::silent_time.
  virtual void fill_silence(std::string event) = 0;

  // `callback` runs on the event loop if the connection closes before the answer ends, or has closed already.
  virtual void on_disconnect(std::function<void()> callback) = 0;
};

using Task = std::function<void()>;

// One event loop for all connections, and a few workers for whatever could hold it up.
class HttpServer {
 public:
  struct Handlers {
    std::function<void(IncomingRequest, std::shared_ptr<Responder>)> request;  // called on the event loop
    std::function<HttpResponse(int status, std::string message)> bad_request;  // words a breach of HTTP or its limits
  };

  // Takes the port, or a free one for 0. Throws an Error if it cannot.
  HttpServer(const std::string& host, int port, HttpLimits limits = {});
  ~HttpServer();

  int port() const;

  void start(Handlers handlers);

  // Drops every connection and waits for the threads. Later tasks and writes are discarded.
  void stop();

  void run_on_loop(Task task);
  void run_on_worker(Task task);
  // For work that can take seconds, and so must not occupy the workers.
  void run_apart(Task task);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace dunlin
