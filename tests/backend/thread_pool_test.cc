#include "backend/host/thread_pool.h"

#include <gmock/gmock.h>

#include <chrono>
#include <latch>
#include <random>

namespace dunlin::host {
namespace {

TEST(ThreadPool, RunsEachTaskOnceAndNeverSharesAThreadNumber) {
  std::mt19937 random(1);
  for (const int threads : {1, 2, 7}) {
    ThreadPool pool(threads);
    std::vector<int> by_thread(threads);
    int total = 0;
    for (int job = 0; job < 3000; ++job) {
      std::vector<int> runs(random() % 40);
      pool.run(static_cast<int>(runs.size()), [&](int task, int thread) {
        ++runs[task];
        ++by_thread[thread];
      });
      ASSERT_THAT(runs, testing::Each(1));
      total += static_cast<int>(runs.size());
    }
    for (const int count : by_thread) total -= count;
    EXPECT_EQ(total, 0);
  }
}

TEST(ThreadPool, WakesAllItsWorkersAfterTheyHaveSlept) {
  ThreadPool pool(4);
  for (int round = 0; round < 3; ++round) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    std::latch all_here(4);
    std::vector<int> threads(4);
    pool.run(4, [&](int task, int thread) {
      threads[task] = thread;
      all_here.arrive_and_wait();
    });
    EXPECT_THAT(threads, testing::UnorderedElementsAre(0, 1, 2, 3));
  }
}

}  // namespace
}  // namespace dunlin::host
