#pragma once

#include <optional>
#include <string>

#include "base/json_fwd.h"
#include "cli/device.h"
#include "selftest/timing.h"

namespace dunlin {

// The timing half of `dunlin selftest`.
class TimingReport {
 public:
  TimingReport() = default;
  // What matches `patterns`, and on a GPU its limits. The reference is not meant to be fast, so it has no timings.
  TimingReport(const ChosenDevice& device, const std::string& patterns);

  bool empty() const { return timings_.empty() && !gpu_; }
  // Sets "limits" and "timings" in the report. With `print`, each line of a table appears once it is measured.
  void run(bool print, Json& report);

 private:
  std::optional<Gpu> gpu_;  // whose limits to measure
  suite::Timings timings_;
};

}  // namespace dunlin
