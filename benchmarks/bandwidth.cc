// bandwidth THREADS: prints the rate in GB/s at which that many threads read 2 GB of memory on huge pages.
// A core keeps more reads in flight when it follows several streams, so this is the best of 1 to 16 for each thread.

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <thread>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bandwidth.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace dunlin::HWY_NAMESPACE {

// Reads `streams` runs of `length` words, a multiple of 8, taking a cache line from each in turn.
uint64_t read_streams(const uint64_t* words, size_t length, size_t streams) {
  namespace hn = hwy::HWY_NAMESPACE;
  constexpr size_t kLineWords = 8;
  const hn::CappedTag<uint64_t, kLineWords> tag;
  auto sum = hn::Zero(tag);
  for (size_t at = 0; at < length; at += kLineWords) {
    for (size_t stream = 0; stream < streams; ++stream) {
      const uint64_t* line = words + stream * length + at;
      auto line_sum = hn::Load(tag, line);
      for (size_t i = hn::Lanes(tag); i < kLineWords; i += hn::Lanes(tag)) {
        line_sum = hn::Add(line_sum, hn::Load(tag, line + i));
      }
      sum = hn::Add(sum, line_sum);
    }
  }
  return hn::ReduceSum(tag, sum);
}

}  // namespace dunlin::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dunlin {
namespace {

HWY_EXPORT(read_streams);

constexpr size_t kWords = 2'000'000'000 / sizeof(uint64_t);
constexpr int kMaxThreads = 4096;
constexpr int kPasses = 2;

template <class Work>
double seconds_on_threads(size_t threads, const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::jthread> team(threads);
  for (size_t i = 0; i < threads; ++i) team[i] = std::jthread(work, i);
  team.clear();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double best_bytes_per_second(uint64_t* words, size_t threads) {
  const size_t share = kWords / threads / 8 * 8;
  seconds_on_threads(threads, [&](size_t thread) { std::fill_n(words + thread * share, share, 1); });
  std::atomic<uint64_t> words_read;  // every word is 1, so the sum counts them and the reads cannot be optimised away
  double best = 0;
  for (int pass = 0; pass < kPasses; ++pass) {
    for (const size_t streams : {1, 2, 3, 4, 6, 8, 12, 16}) {
      // An odd number of lines keeps the streams out of each other's cache sets.
      const size_t length = ((share / streams / 8 - 1) | 1) * 8;
      words_read = 0;
      const double seconds = seconds_on_threads(threads, [&](size_t thread) {
        words_read += HWY_DYNAMIC_DISPATCH(read_streams)(words + thread * share, length, streams);
      });
      best = std::max(best, static_cast<double>(words_read * sizeof(uint64_t)) / seconds);
    }
  }
  return best;
}

}  // namespace
}  // namespace dunlin

int main(int argc, char** argv) {
  int threads = 0;
  if (argc != 2 || *std::from_chars(argv[1], argv[1] + std::strlen(argv[1]), threads).ptr != '\0' || threads < 1 ||
      threads > dunlin::kMaxThreads) {
    std::fprintf(stderr, "usage: bandwidth THREADS (1 to %d)\n", dunlin::kMaxThreads);
    return 2;
  }
  constexpr size_t kBytes = dunlin::kWords * sizeof(uint64_t);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    std::perror("bandwidth: cannot allocate 2 GB");
    return 1;
  }
  if (madvise(memory, kBytes, MADV_HUGEPAGE) != 0) std::perror("bandwidth: measuring without huge pages");
  std::printf("%.2f\n", dunlin::best_bytes_per_second(static_cast<uint64_t*>(memory), threads) / 1e9);
  return 0;
}
#endif
