#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "backend/gpu.h"
#include "selftest/suite.h"

namespace dunlin::suite {

struct Outcome {
  std::string name;
  double error = 0;     // as a multiple of the bound
  std::string failure;  // what the check threw
  double seconds = 0;

  bool passed() const { return error <= 1; }
};

// In the order of their names, up to `threads` at a time.
std::vector<Outcome> run_checks(const Checks& checks, const Subject& subject, int threads);

// Whether `name` contains one of the comma-separated patterns, in which * stands for any text.
bool matches(const std::string& name, std::string_view patterns);

// With the graphs that the checks record.
cuda::BackendOptions options_for_checks(cuda::FastPaths paths);

Subject gpu_subject(const Gpu& gpu, cuda::FastPaths paths);
// On a few multiprocessors, where small inputs make each block take many turns, as real ones do on the whole chip.
Subject crowded_gpu_subject(const Gpu& gpu, cuda::FastPaths paths);
Subject cpu_subject(int threads);

}  // namespace dunlin::suite
