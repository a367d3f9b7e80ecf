#include "server/http.h"

#include <algorithm>
#include <boost/asio/dispatch.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <optional>
#include <thread>
#include <unordered_set>
#include <utility>

#include "base/error.h"
#include "base/log.h"

namespace dunlin {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;
using Socket = asio::basic_stream_socket<tcp, asio::io_context::executor_type>;

constexpr size_t kReadBytes = size_t{64} << 10;
constexpr auto kSweepInterval = std::chrono::seconds(5);
constexpr auto kLingerTime = std::chrono::seconds(5);
constexpr auto kAcceptRetryDelay = std::chrono::milliseconds(200);

constexpr size_t kThreadsApart = 16;

class Connection;

struct EventLoop {
  asio::io_context context{1};
  HttpLimits limits;
  HttpServer::Handlers handlers;
  std::unordered_set<std::shared_ptr<Connection>> connections;
};

// Lives on the event loop. A read is always pending, so that a disconnect is seen even while nothing is written.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(EventLoop& loop, Socket socket) : loop_(loop), socket_(std::move(socket)) {}

  void start() {
    error_code ignored;
    std::ignore = socket_.set_option(tcp::no_delay(true), ignored);
    await_request();
    read();
  }

  bool is_answering(uint64_t request) const { return phase_ == Phase::kAnswering && request == requests_; }
  bool was_dropped_during(uint64_t request) const { return dropped_request_ == request; }
  void on_disconnect(Task callback) { on_disconnect_ = std::move(callback); }

  void respond(const HttpResponse& response) {
    if (streaming_) return close();  // the status has gone out, so only a cut stream can show the failure
    queue_head(response.status, response.content_type,
               fmt::format("Content-Length: {}\r\n{}", response.body.size(), response.fields));
    if (!head_only_) queued_ += response.body;
    end_answer();
  }

  void stream(std::string_view events, bool last) {
    if (queued_.size() > loop_.limits.unsent_bytes) {
      log::warning("Dropped a client that left {} of its stream unread", log::readable_bytes(queued_.size()));
      return close();
    }
    if (!std::exchange(streaming_, true)) {
      keep_alive_ &= chunked_;
      queue_head(200, "text/event-stream; charset=utf-8",
                 fmt::format("Cache-Control: no-cache\r\n{}", chunked_ ? "Transfer-Encoding: chunked\r\n" : ""));
    }
    if (chunked_) {
      if (!events.empty()) queued_ += fmt::format("{:x}\r\n{}\r\n", events.size(), events);
      if (last) queued_ += "0\r\n\r\n";
    } else {
      queued_ += events;
    }
    last_event_ = Clock::now();
    last ? end_answer() : write();
  }

  void fill_silence(std::string event) {
    silence_timer_.expires_at((streaming_ ? last_event_ : Clock::now()) + loop_.limits.silent_time);
    silence_timer_.async_wait(
        [weak = weak_from_this(), request = requests_, event = std::move(event)](error_code error) {
          const auto self = weak.lock();
          if (error || !self || !self->is_answering(request)) return;
          if (self->streaming_ && Clock::now() - self->last_event_ >= self->loop_.limits.silent_time)
            self->stream(event, false);
          self->fill_silence(event);
        });
  }

  bool is_overdue(Clock::time_point now) const {
    if (phase_ == Phase::kAnswering && sending_.empty()) return false;
    return now - last_progress_ > (phase_ == Phase::kLingering ? kLingerTime : loop_.limits.idle_time);
  }

  void close() {
    if (phase_ == Phase::kAnswering) dropped_request_ = requests_;
    phase_ = Phase::kClosed;
    error_code ignored;
    std::ignore = socket_.close(ignored);
    if (on_disconnect_) std::exchange(on_disconnect_, {})();
    loop_.connections.erase(shared_from_this());
  }

 private:
  // Lingering discards what the client still sends: closing on unread bytes would reset it before it read our answer.
  enum class Phase { kReading, kAnswering, kFlushing, kLingering, kClosed };

  void await_request() {
    phase_ = Phase::kReading;
    last_progress_ = Clock::now();
    streaming_ = head_only_ = false;
    parser_.emplace();
    parser_->header_limit(loop_.limits.header_bytes);
    parser_->body_limit(loop_.limits.body_bytes);
  }

  void read() {
    socket_.async_read_some(asio::buffer(read_buffer_.get(), kReadBytes),
                            [self = shared_from_this()](error_code error, size_t size) {
                              if (error || self->phase_ == Phase::kClosed) return self->close();
                              self->on_read(size);
                              if (self->phase_ != Phase::kClosed) self->read();
                            });
  }

  void on_read(size_t size) {
    if (phase_ != Phase::kReading && !keep_alive_) return;
    if (received_.size() > loop_.limits.header_bytes + loop_.limits.body_bytes) return close();
    received_.commit(asio::buffer_copy(received_.prepare(size), asio::buffer(read_buffer_.get(), size)));
    if (phase_ != Phase::kReading) return;  // a pipelined request waits for its turn
    last_progress_ = Clock::now();
    parse();
  }

  void parse() {
    while (received_.size() > 0) {
      const bool had_head = parser_->is_header_done();
      error_code error;
      received_.consume(parser_->put(received_.data(), error));
      if (error == http::error::need_more) return;
      if (error) return refuse(error);
      if (parser_->is_done()) return dispatch();
      if (!had_head && boost::beast::iequals(parser_->get()[http::field::expect], "100-continue")) {
        queued_ += "HTTP/1.1 100 Continue\r\n\r\n";
        write();
      }
    }
  }

  void refuse(error_code error) {
    keep_alive_ = false;
    const auto too_large = [&](int status, std::string_view part, size_t limit) {
      respond(loop_.handlers.bad_request(
          status, fmt::format("The request's {} is over the limit of {}", part, log::readable_bytes(limit))));
    };
    if (error == http::error::body_limit) return too_large(413, "body", loop_.limits.body_bytes);
    if (error == http::error::header_limit) return too_large(431, "header", loop_.limits.header_bytes);
    respond(loop_.handlers.bad_request(400, "The request is not valid HTTP/1.1: " + error.message()));
  }

  void dispatch();

  void queue_head(int status, std::string_view content_type, std::string_view fields) {
    const std::string_view reason = http::obsolete_reason(http::int_to_status(status));
    queued_ += fmt::format("HTTP/1.1 {} {}\r\nContent-Type: {}\r\nConnection: {}\r\n{}\r\n", status, reason,
                           content_type, keep_alive_ ? "keep-alive" : "close", fields);
  }

  void end_answer() {
    phase_ = Phase::kFlushing;
    on_disconnect_ = {};
    write();
  }

  // Starts the next write, unless one is under way.
  void write() {
    if (!sending_.empty()) return;
    if (queued_.empty()) return after_writing();
    sending_ = std::exchange(queued_, {});
    sent_ = 0;
    write_rest();
  }

  void write_rest() {
    last_progress_ = Clock::now();
    socket_.async_write_some(asio::buffer(sending_) + sent_,
                             [self = shared_from_this()](error_code error, size_t size) {
                               if (error || self->phase_ == Phase::kClosed) return self->close();
                               self->sent_ += size;
                               if (self->sent_ < self->sending_.size()) return self->write_rest();
                               std::string().swap(self->sending_);
                               self->write();
                             });
  }

  void after_writing() {
    if (phase_ != Phase::kFlushing) return;
    if (keep_alive_) {
      await_request();
      return parse();
    }
    phase_ = Phase::kLingering;
    error_code ignored;
    std::ignore = socket_.shutdown(tcp::socket::shutdown_send, ignored);
  }

  EventLoop& loop_;
  Socket socket_;
  Phase phase_ = Phase::kReading;
  Clock::time_point last_progress_;

  std::unique_ptr<char[]> read_buffer_ = std::make_unique_for_overwrite<char[]>(kReadBytes);
  boost::beast::flat_buffer received_;
  std::optional<http::request_parser<http::string_body>> parser_;

  uint64_t requests_ = 0;
  std::optional<uint64_t> dropped_request_;
  bool keep_alive_ = true;
  bool chunked_ = true;
  bool head_only_ = false;
  bool streaming_ = false;
  Task on_disconnect_;
  Clock::time_point last_event_;
  asio::steady_timer silence_timer_{loop_.context};

  std::string queued_;
  std::string sending_;
  size_t sent_ = 0;
};

// Carries calls to the event loop. It does not own the connection, so any thread may drop it.
class ConnectionResponder : public Responder {
 public:
  ConnectionResponder(asio::io_context& context, std::weak_ptr<Connection> connection, uint64_t request)
      : context_(context), connection_(std::move(connection)), request_(request) {}

  void respond(HttpResponse response) override {
    while_answering([response = std::move(response)](Connection& connection) { connection.respond(response); });
  }

  void stream(std::string events, bool last) override {
    while_answering([events = std::move(events), last](Connection& connection) { connection.stream(events, last); });
  }

  void fill_silence(std::string event) override {
    while_answering([event = std::move(event)](Connection& connection) { connection.fill_silence(event); });
  }

  void on_disconnect(Task callback) override {
    asio::dispatch(context_, [weak = connection_, request = request_, callback = std::move(callback)]() mutable {
      const auto connection = weak.lock();
      if (!connection || connection->was_dropped_during(request)) return callback();
      if (connection->is_answering(request)) connection->on_disconnect(std::move(callback));
    });
  }

 private:
  template <class Action>
  void while_answering(Action action) {
    asio::dispatch(context_, [weak = connection_, request = request_, action = std::move(action)] {
      if (const auto connection = weak.lock(); connection && connection->is_answering(request)) action(*connection);
    });
  }

  asio::io_context& context_;
  std::weak_ptr<Connection> connection_;
  uint64_t request_;
};

void Connection::dispatch() {
  auto message = parser_->release();
  phase_ = Phase::kAnswering;
  keep_alive_ = message.keep_alive();
  chunked_ = message.version() >= 11;
  head_only_ = message.method() == http::verb::head;
  const std::string_view target = message.target();
  loop_.handlers.request({.method = head_only_ ? "GET" : std::string(message.method_string()),
                          .path = std::string(target.substr(0, target.find('?'))),
                          .authorization = message[http::field::authorization],
                          .api_key = message["x-api-key"],
                          .body = std::move(message.body()),
                          .received = Clock::now()},
                         std::make_shared<ConnectionResponder>(loop_.context, weak_from_this(), ++requests_));
}

}  // namespace

struct HttpServer::State : EventLoop {
  asio::basic_socket_acceptor<tcp, asio::io_context::executor_type> acceptor{context};
  asio::steady_timer accept_timer{context};
  asio::steady_timer sweep_timer{context};
  asio::thread_pool workers{std::clamp(std::thread::hardware_concurrency() / 4, 2U, 8U)};
  asio::thread_pool apart{kThreadsApart};
  std::thread thread;
  int port = 0;

  void accept() {
    acceptor.async_accept([this](error_code error, Socket socket) {
      if (error) {
        log::warning("Cannot accept a connection: {}", error.message());
        accept_timer.expires_after(kAcceptRetryDelay);
        return accept_timer.async_wait([this](error_code) { accept(); });
      }
      (*connections.insert(std::make_shared<Connection>(*this, std::move(socket))).first)->start();
      accept();
    });
  }

  template <class Predicate>
  void close_connections(Predicate should_close) {
    for (const auto& connection : std::vector(connections.begin(), connections.end())) {
      if (should_close(*connection)) connection->close();
    }
  }

  void sweep() {
    close_connections([now = Clock::now()](const Connection& connection) { return connection.is_overdue(now); });
    sweep_timer.expires_after(std::min<Clock::duration>(limits.idle_time, kSweepInterval));
    sweep_timer.async_wait([this](error_code) { sweep(); });
  }
};

HttpServer::HttpServer(const std::string& host, int port, HttpLimits limits) : state_(std::make_unique<State>()) {
  state_->limits = limits;
  auto& acceptor = state_->acceptor;
  try {
    const auto found = tcp::resolver(state_->context).resolve(host, std::to_string(port), tcp::resolver::passive);
    // Clients of a name with addresses of both kinds, such as localhost, can all reach the IPv4 one.
    const auto ipv4 =
        std::find_if(found.begin(), found.end(), [](auto& at) { return at.endpoint().address().is_v4(); });
    const tcp::endpoint endpoint = *(ipv4 == found.end() ? found.begin() : ipv4);
    acceptor.open(endpoint.protocol());
    acceptor.set_option(asio::socket_base::reuse_address(true));
    acceptor.bind(endpoint);
    acceptor.listen();
    state_->port = acceptor.local_endpoint().port();
  } catch (const boost::system::system_error& error) {
    const bool port_at_fault =
        error.code() == asio::error::address_in_use || error.code() == asio::error::access_denied;
    fail("Cannot listen on {} port {}: {}. {}", host, port, error.code().message(),
         port_at_fault ? "Choose another --port, or 0 for any free one" : "--host takes an address of this machine");
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): a loop that cannot be stopped must end the process
HttpServer::~HttpServer() { stop(); }

int HttpServer::port() const { return state_->port; }

void HttpServer::start(Handlers handlers) {
  state_->handlers = std::move(handlers);
  state_->accept();
  state_->sweep();
  state_->thread = std::thread([this] { state_->context.run(); });
}

void HttpServer::stop() {
  if (!state_->thread.joinable()) return;
  run_on_loop([this] {
    state_->acceptor.close();
    state_->close_connections([](const Connection&) { return true; });
    state_->context.stop();
  });
  state_->thread.join();
  for (asio::thread_pool* pool : {&state_->workers, &state_->apart}) {
    pool->stop();
    pool->join();
  }
}

void HttpServer::run_on_loop(Task task) { asio::post(state_->context, std::move(task)); }

void HttpServer::run_on_worker(Task task) { asio::post(state_->workers, std::move(task)); }

void HttpServer::run_apart(Task task) { asio::post(state_->apart, std::move(task)); }

}  // namespace dunlin
