#include <fmt/format.h>

#include <cstdlib>

#include "backend/cuda/subjects.h"
#include "backend/samplers.h"
#include "selftest/block_scaled_checks.h"
#include "selftest/runner.h"

namespace dunlin::suite {
namespace {

constexpr int kSkipped = 77;  // as ctest is told

const Gpu& gpu() {
  static const GpuSearch search = find_gpu();
  if (search.gpu) return *search.gpu;
  fmt::print("Skipped: {}\n", search.reason);
  std::exit(kSkipped);
}

}  // namespace

std::map<std::string, Subject> cuda_subjects() {
  return {{"portable", gpu_subject(gpu(), {})},
          {"best", gpu_subject(gpu(), fast_paths_of(gpu().chip))},
          {"crowded", crowded_gpu_subject(gpu(), fast_paths_of(gpu().chip))}};
}

std::optional<Subject> block_scaled_subject() {
  if (!fast_paths_of(gpu().chip).block_scaled) return {};
  return gpu_subject(gpu(), kOnTrial);
}

std::map<std::string, Subject> samplers() { return {{"cuda", cuda_subjects().at("best")}}; }

int affordable_draws() { return 2000; }

}  // namespace dunlin::suite
