#include "bench/load.h"

#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <ctime>
#include <limits>
#include <span>
#include <system_error>
#include <unordered_map>

#include "base/error.h"
#include "io/http.h"
#include "io/progress.h"

namespace dunlin::bench {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

double seconds_on(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

void allow_connections(size_t count) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  if (setrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur < count + 32) {
    fail("{} streams need more than the limit of {} open files; raise `ulimit -Hn` or lower --max-concurrency", count,
         limit.rlim_max);
  }
}

// libcurl's transfers on epoll, so that the cost of an event does not grow with the number of streams.
class EventLoop {
 public:
  EventLoop() {
    if (epoll_ < 0) fail("cannot create an event loop: {}", std::generic_category().message(errno));
    curl_multi_setopt(multi_, CURLMOPT_SOCKETFUNCTION, &EventLoop::watch_socket);
    curl_multi_setopt(multi_, CURLMOPT_SOCKETDATA, this);
    curl_multi_setopt(multi_, CURLMOPT_TIMERFUNCTION, &EventLoop::set_timer);
    curl_multi_setopt(multi_, CURLMOPT_TIMERDATA, this);
  }
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;
  ~EventLoop() {
    curl_multi_cleanup(multi_);
    close(epoll_);
  }

  double now() const { return seconds_on(CLOCK_MONOTONIC) - origin_; }

  // Connects at once, as the request's clock is running.
  void add(CURL* transfer) {
    curl_multi_add_handle(multi_, transfer);
    act(CURL_SOCKET_TIMEOUT, 0);
  }

  // Returns after some events, or at `deadline`.
  void poll(double deadline) {
    const double wait = std::clamp(std::min(deadline, timer_) - now(), 0.0, 1.0);
    std::array<epoll_event, 256> events;
    const int count = epoll_wait(epoll_, events.data(), events.size(), static_cast<int>(std::ceil(wait * 1000)));
    for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
      act(event.data.fd, ((event.events & (EPOLLIN | EPOLLHUP | EPOLLERR)) != 0 ? CURL_CSELECT_IN : 0) |
                             ((event.events & EPOLLOUT) != 0 ? CURL_CSELECT_OUT : 0));
    }
    if (now() >= timer_) {
      timer_ = kNever;
      act(CURL_SOCKET_TIMEOUT, 0);
    }
  }

  std::optional<std::pair<CURL*, CURLcode>> take_finished() {
    int left = 0;
    const CURLMsg* message = curl_multi_info_read(multi_, &left);
    if (message == nullptr) return std::nullopt;
    const std::pair finished(message->easy_handle, message->data.result);
    curl_multi_remove_handle(multi_, finished.first);
    return finished;
  }

 private:
  void act(curl_socket_t socket, int events) {
    int running = 0;
    const CURLMcode code = curl_multi_socket_action(multi_, socket, events, &running);
    if (code != CURLM_OK) fail("the client's event loop failed: {}", curl_multi_strerror(code));
  }

  static int watch_socket(CURL*, curl_socket_t socket, int what, void* loop, void* is_watched) {
    auto& self = *static_cast<EventLoop*>(loop);
    if (what == CURL_POLL_REMOVE) {
      epoll_ctl(self.epoll_, EPOLL_CTL_DEL, socket, nullptr);
      return 0;
    }
    epoll_event event{};
    event.data.fd = socket;
    if ((what & CURL_POLL_IN) != 0) event.events |= EPOLLIN;
    if ((what & CURL_POLL_OUT) != 0) event.events |= EPOLLOUT;
    curl_multi_assign(self.multi_, socket, loop);
    return epoll_ctl(self.epoll_, is_watched != nullptr ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, socket, &event);
  }

  static int set_timer(CURLM*, long milliseconds, void* loop) {
    auto& self = *static_cast<EventLoop*>(loop);
    self.timer_ = milliseconds < 0 ? kNever : self.now() + static_cast<double>(milliseconds) / 1000;
    return 0;
  }

  CURLM* multi_ = curl_multi_init();
  int epoll_ = epoll_create1(EPOLL_CLOEXEC);
  double origin_ = seconds_on(CLOCK_MONOTONIC);
  double timer_ = kNever;
};

class Stream {
 public:
  Stream(const Load& load, size_t number, Reply& reply, const EventLoop& loop)
      : loop_(loop), reply_(reply), events_(reply), request_(load.url, load.api_key) {
    request_.post_json(load.body(number));
    request_.set(CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
    request_.set(CURLOPT_FRESH_CONNECT, 1L);
    request_.set(CURLOPT_FORBID_REUSE, 1L);
    request_.set_timeout(CURLOPT_TIMEOUT_MS, Seconds(load.request_timeout));
    request_.on_body([this](std::string_view bytes) { events_.feed(bytes, loop_.now()); });
    reply.due = load.arrival_times[number];
    reply.start = loop.now();
  }

  CURL* handle() const { return request_.handle(); }

  void finish(CURLcode result) {
    reply_.error = request_.failure(result);
    try {
      if (reply_.ok()) events_.finish(loop_.now());
    } catch (const Error& error) {
      reply_.error = error.what();
    }
  }

 private:
  const EventLoop& loop_;
  Reply& reply_;
  ReplyStream events_;
  HttpRequest request_;
};

}  // namespace

LoadResult run_load(const Load& load) {
  const size_t count = load.arrival_times.size();
  const size_t slots = std::min<size_t>(load.max_concurrency, count);
  allow_connections(slots);
  LoadResult result{.replies = std::vector<Reply>(count)};
  Progress progress(load.label, Progress::Unit::kRequests, 0, std::ssize(result.replies), load.show_progress);

  EventLoop loop;
  std::unordered_map<CURL*, std::unique_ptr<Stream>> in_flight;
  result.start_unix = seconds_on(CLOCK_REALTIME);
  const double cpu_at_start = seconds_on(CLOCK_THREAD_CPUTIME_ID);
  size_t next = 0;
  const auto next_launch = [&] { return next < count && in_flight.size() < slots ? load.arrival_times[next] : kNever; };
  while (next < count || !in_flight.empty()) {
    // One launch a turn, so that a burst of them does not delay the reading of the streams under way.
    if (next_launch() <= loop.now()) {
      auto stream = std::make_unique<Stream>(load, next, result.replies[next], loop);
      CURL* const handle = stream->handle();
      in_flight.emplace(handle, std::move(stream));
      loop.add(handle);
      ++next;
      loop.poll(0);
    } else {
      loop.poll(next_launch());
    }
    int64_t finished_now = 0;
    for (; const auto finished = loop.take_finished(); ++finished_now) {
      in_flight.extract(finished->first).mapped()->finish(finished->second);
    }
    progress.advance(finished_now);
  }
  result.duration = loop.now();
  result.cpu_seconds = seconds_on(CLOCK_THREAD_CPUTIME_ID) - cpu_at_start;
  return result;
}

}  // namespace dunlin::bench
