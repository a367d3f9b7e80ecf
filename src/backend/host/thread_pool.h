#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace dunlin::host {

// Runs the tasks of one operation on all threads, the caller's included. Workers spin between operations, as a step
// has hundreds, and sleep once none has come for a few milliseconds.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls body(task, thread) for each task in [0, tasks). Each thread starts on its own run of neighbouring tasks,
  // which keeps its reads sequential, and then helps the others. The body must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    run(tasks, &body, [](const void* it, int task, int thread) { (*static_cast<const Body*>(it))(task, thread); });
  }

 private:
  using Call = void (*)(const void* body, int task, int thread);

  struct alignas(128) Share {
    std::atomic<int> next = 0;
    int end = 0;
  };

  void run(int tasks, const void* body, Call call);
  void take_tasks(int thread);
  void work(int thread);
  void stop();

  std::vector<Share> shares_;
  const void* body_ = nullptr;
  Call call_ = nullptr;
  // The job's number, whether workers may still join it, and how many are in it. A worker that the system has
  // descheduled never joins, so nobody waits for it.
  alignas(128) std::atomic<uint32_t> state_ = 0;
  std::atomic<bool> stopping_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace dunlin::host
