#include "selftest/runner.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <chrono>
#include <ranges>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/kernels.h"
#include "backend/host/thread_pool.h"

namespace dunlin::suite {
namespace {

Subject subject_with(const Gpu& gpu, const cuda::BackendOptions& options) {
  return {[=](const BackendPlan& plan) { return gpu.module->make_backend(gpu.index, plan, options); }, kBf16Roundoff};
}

}  // namespace

std::vector<Outcome> run_checks(const Checks& checks, const Subject& subject, int threads) {
  std::vector<Outcome> outcomes;
  for (const auto& check : checks) outcomes.push_back({check.first});
  const int count = static_cast<int>(outcomes.size());
  host::ThreadPool(std::max(1, std::min(threads, count))).run(count, [&](int index, int /*thread*/) {
    Outcome& outcome = outcomes[index];
    const auto start = std::chrono::steady_clock::now();
    try {
      outcome.error = checks.at(outcome.name)(subject);
    } catch (const std::exception& error) {
      outcome.error = INFINITY;
      outcome.failure = error.what();
    }
    outcome.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  });
  return outcomes;
}

bool matches(const std::string& name, std::string_view patterns) {
  return patterns.empty() || std::ranges::any_of(std::views::split(patterns, ','), [&](const auto& part) {
           const std::string pattern = fmt::format("*{}*", std::string_view(part.begin(), part.end()));
           return !part.empty() && fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
         });
}

cuda::BackendOptions options_for_checks(cuda::FastPaths paths) { return {.paths = paths, .largest_graph = 4}; }

Subject gpu_subject(const Gpu& gpu, cuda::FastPaths paths) { return subject_with(gpu, options_for_checks(paths)); }

Subject crowded_gpu_subject(const Gpu& gpu, cuda::FastPaths paths) {
  cuda::BackendOptions options = options_for_checks(paths);
  options.multiprocessors = 4;
  return subject_with(gpu, options);
}

Subject cpu_subject(int threads) {
  return {[=](const BackendPlan& plan) { return make_cpu_backend(plan, threads); },
          cpu::best_kernels().tile.paired ? kBf16Roundoff : 0};
}

}  // namespace dunlin::suite
