#include "backend/host/thread_pool.h"

#include <hwy/cache_control.h>

#include <chrono>
#include <system_error>

#include "base/error.h"

namespace dunlin::host {
namespace {

constexpr uint32_t kOpen = 1 << 12;
constexpr uint32_t kInside = kOpen - 1;
constexpr uint32_t kJob = kOpen << 1;
constexpr std::chrono::milliseconds kIdleBeforeSleep{3};

// Spins, and then also offers the core to whichever thread needs it: the HTTP threads have none of their own.
class Backoff {
 public:
  void pause() {
    if (++spins_ % kSpinsPerYield != 0) return hwy::Pause();
    std::this_thread::yield();
    const auto now = std::chrono::steady_clock::now();
    if (spins_ == kSpinsPerYield) start_ = now;
    long_idle_ = now - start_ > kIdleBeforeSleep;
  }

  bool long_idle() const { return long_idle_; }

 private:
  static constexpr uint64_t kSpinsPerYield = 512;

  uint64_t spins_ = 0;
  std::chrono::steady_clock::time_point start_;
  bool long_idle_ = false;
};

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { work(thread); });
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads: {}; lower --threads", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  state_ += kJob;
  state_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(int tasks, const void* body, Call call) {
  if (tasks <= 1 || workers_.empty()) {
    for (int task = 0; task < tasks; ++task) call(body, task, 0);
    return;
  }
  body_ = body;
  call_ = call;
  for (int thread = 0; thread < threads(); ++thread) {
    shares_[thread].next.store(static_cast<int>(int64_t{tasks} * thread / threads()), std::memory_order_relaxed);
    shares_[thread].end = static_cast<int>(int64_t{tasks} * (thread + 1) / threads());
  }
  state_ += kJob + kOpen;
  state_.notify_all();
  take_tasks(0);
  state_ -= kOpen;
  for (Backoff backoff; (state_ & kInside) != 0;) backoff.pause();
}

void ThreadPool::take_tasks(int thread) {
  for (int i = 0; i < threads(); ++i) {
    Share& share = shares_[(thread + i) % threads()];
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      const int task = share.next.fetch_add(1, std::memory_order_relaxed);
      if (task < share.end) call_(body_, task, thread);
    }
  }
}

void ThreadPool::work(int thread) {
  uint32_t last_job = 0;
  for (Backoff backoff;;) {
    uint32_t state = state_;
    if (stopping_) return;
    if (state / kJob == last_job) {
      backoff.long_idle() ? state_.wait(state) : backoff.pause();
      continue;
    }
    if ((state & kOpen) != 0) {
      if (!state_.compare_exchange_weak(state, state + 1)) continue;
      take_tasks(thread);
      --state_;
    }
    last_job = state / kJob;
    backoff = {};
  }
}

}  // namespace dunlin::host
