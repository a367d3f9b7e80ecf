#include "cli/device.h"

#include <algorithm>

#include "backend/host/machine.h"
#include "base/error.h"
#include "base/log.h"

namespace dunlin {
namespace {

// More would not read a disk faster, and each pins host memory.
constexpr int kMostLoadingThreads = 16;

GpuSearch search(Device asked) {
  if (asked != Device::kAuto && asked != Device::kCuda) return {};
  try {
    return find_gpu();
  } catch (const Error& error) {
    fail("The GPU cannot be used: {}\n--device cpu runs without it", error.what());
  }
}

}  // namespace

ChosenDevice choose_device(const DeviceOptions& options) {
  const auto [gpu, reason] = search(options.kind);
  if (options.kind == Device::kCuda && !gpu) fail("--device cuda needs a GPU, but {}", reason);

  ChosenDevice chosen{.kind = options.kind, .reason = "as requested", .gpu = gpu};
  if (options.kind == Device::kAuto) {
    chosen.kind = gpu ? Device::kCuda : Device::kCpu;
    chosen.reason = "auto: " + reason;
  } else if (gpu) {
    chosen.reason += ": " + reason;
  }
  chosen.threads = options.threads ? *options.threads : host::usable_cores();
  if (gpu && !options.threads) chosen.threads = std::min(chosen.threads, kMostLoadingThreads);
  if (gpu && !options.portable_kernels) chosen.paths = fast_paths_of(gpu->chip);
  if (!gpu && options.portable_kernels) log::warning("--portable-kernels has no effect without a GPU");
  return chosen;
}

}  // namespace dunlin
