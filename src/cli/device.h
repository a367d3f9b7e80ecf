#pragma once

#include <optional>
#include <string>

#include "backend/gpu.h"
#include "cli/engine_options.h"

namespace dunlin {

struct ChosenDevice {
  Device kind = Device::kCpu;  // never kAuto
  std::string reason;
  int threads = 1;  // that compute or, with a GPU, that load weights and run checks
  std::optional<Gpu> gpu;
  cuda::FastPaths paths;  // not yet checked
};

// Throws an Error where a GPU is asked for or present, but cannot be used.
ChosenDevice choose_device(const DeviceOptions& options);

}  // namespace dunlin
