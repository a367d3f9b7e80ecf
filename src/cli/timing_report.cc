#include "cli/timing_report.h"

#include <cstdio>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "selftest/runner.h"

namespace dunlin {
namespace {

void print_limits(const cuda::DeviceLimits& limits) {
  const double flops = limits.matmul_flops_per_second;
  fmt::print("\nLimits: {:.0f} GB/s read; {} ({})\n", limits.read_bytes_per_second / 1e9,
             flops > 0 ? fmt::format("{:.0f} TFLOP/s in BF16", flops / 1e12) : "no matmul rate", limits.matmul_source);
}

// The least time that the limits allow, over the time taken, and which of them sets it.
std::string share_of_limit(const suite::Timing& timing, const cuda::DeviceLimits& limits) {
  if (limits.read_bytes_per_second == 0) return "";
  const double reading = timing.bytes / limits.read_bytes_per_second;
  const double multiplying = limits.matmul_flops_per_second > 0 ? timing.flops / limits.matmul_flops_per_second : 0;
  return fmt::format("{:>4.0f}% of {}", 100 * std::max(reading, multiplying) / timing.seconds,
                     reading >= multiplying ? "bandwidth" : "matmul");
}

constexpr std::string_view kColumns = "{:<60} {:>10} {:>9} {:>9} {:>8} {:>8} {}\n";

void print_line(const std::string& name, const suite::Timing& timing, const cuda::DeviceLimits& limits) {
  const auto number = [](double value) { return value == 0 ? "" : fmt::format("{:.{}f}", value, value < 100 ? 2 : 0); };
  fmt::print(kColumns, name, number(timing.seconds * 1e6), number(timing.bytes / 1e6), number(timing.flops / 1e9),
             number(timing.bytes / timing.seconds / 1e9), number(timing.flops / timing.seconds / 1e12),
             share_of_limit(timing, limits));
  std::fflush(stdout);
}

}  // namespace

TimingReport::TimingReport(const ChosenDevice& device, const std::string& patterns) {
  if (!device.gpu && device.kind != Device::kCpu) return;
  timings_ = suite::all_timings(device.gpu ? suite::Rig(*device.gpu, device.paths, device.threads)
                                           : suite::Rig(device.threads));
  std::erase_if(timings_, [&](const auto& timing) { return !suite::matches(timing.first, patterns); });
  if (!timings_.empty() || suite::matches("limits", patterns)) gpu_ = device.gpu;
}

void TimingReport::run(bool print, Json& report) {
  cuda::DeviceLimits limits;
  if (gpu_) {
    limits = gpu_->module->measure_limits(gpu_->index);
    if (print) print_limits(limits);
    const double flops = limits.matmul_flops_per_second;
    report["limits"] = {{"read_bytes_per_second", limits.read_bytes_per_second},
                        {"matmul_flops_per_second", flops > 0 ? Json(flops) : Json()},
                        {"matmul_source", limits.matmul_source}};
  }
  if (print && !timings_.empty()) {
    fmt::print("\n");
    fmt::print(kColumns, "Timing", "us", "MB", "GFLOP", "GB/s", "TFLOP/s", gpu_ ? "Share of the limit" : "");
  }
  report["timings"] = Json::array();
  for (auto& [name, measure] : timings_) {
    suite::Timing timing;
    try {
      timing = std::exchange(measure, {})();  // frees its data before the next is made
    } catch (const Error& error) {
      fail("{}: {}", name, error.what());
    }
    if (print) print_line(name, timing, limits);
    report["timings"].push_back(
        {{"name", name}, {"seconds", timing.seconds}, {"bytes", timing.bytes}, {"flops", timing.flops}});
  }
}

}  // namespace dunlin
