#pragma once

#include <hwy/targets.h>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/kernels.h"
#include "selftest/suite.h"

namespace dunlin::suite {

// Makes the cpu back end choose as if the machine had only this target, for as long as it lives.
class OnlyTarget {
 public:
  explicit OnlyTarget(int64_t target) { hwy::SetSupportedTargetsForTest(target); }
  ~OnlyTarget() { hwy::SetSupportedTargetsForTest(0); }
};

// The cpu back end on each SIMD target that is compiled in and that this machine has, by name.
inline std::map<std::string, Subject> cpu_subjects() {
  std::map<std::string, Subject> subjects;
  // From the plainest up, so that a target that is not compiled in adds nothing.
  const int64_t supported = hwy::SupportedTargets();
  int64_t allowed = 0;
  for (int bit = 62; bit >= 0; --bit) {
    if ((supported >> bit & 1) == 0) continue;
    allowed |= int64_t{1} << bit;
    const OnlyTarget only(allowed);
    std::string name = cpu::best_kernels().name;
    std::erase_if(name, [](char c) { return std::isalnum(c) == 0; });
    const auto make = [allowed](const BackendPlan& plan) {
      const OnlyTarget again(allowed);
      return make_cpu_backend(plan, 3);
    };
    subjects.try_emplace(name, Subject{make, cpu::best_kernels().tile.paired ? kBf16Roundoff : 0});
  }
  return subjects;
}

}  // namespace dunlin::suite
