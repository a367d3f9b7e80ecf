#include "cli/selftest.h"

#include "base/error.h"
#include "base/json.h"
#include "cli/device.h"
#include "cli/timing_report.h"
#include "selftest/block_scaled_checks.h"
#include "selftest/runner.h"

namespace dunlin {
namespace {

using suite::Outcome;

// The attention checks have pools of over 4 GiB.
constexpr uint64_t kGpuBytesPerCheck = uint64_t{5} << 30;

suite::Subject subject_of(const ChosenDevice& device) {
  if (device.gpu) return suite::gpu_subject(*device.gpu, device.paths);
  return device.kind == Device::kCpu ? suite::cpu_subject(device.threads) : suite::Subject{suite::reference, 0};
}

// On a CPU, one check already has every thread.
int checks_at_once(const ChosenDevice& device) {
  if (!device.gpu) return 1;
  const uint64_t room = device.gpu->module->free_bytes(device.gpu->index) / kGpuBytesPerCheck;
  return std::clamp(static_cast<int>(room), 1, device.threads);
}

Json to_json(const std::vector<Outcome>& outcomes) {
  Json list = Json::array();
  for (const Outcome& outcome : outcomes) {
    list.push_back(
        {{"name", outcome.name}, {"passed", outcome.passed()}, {"error", outcome.error}, {"seconds", outcome.seconds}});
    if (!outcome.failure.empty()) list.back()["failure"] = outcome.failure;
  }
  return list;
}

void print(const std::vector<Outcome>& outcomes) {
  if (outcomes.empty()) return;
  fmt::print("\n{:<44} {:>13} {:>8}\n", "Check", "Error / bound", "Seconds");
  for (const Outcome& outcome : outcomes) {
    fmt::print("{:<44} {:>13.3g} {:>8.2f}  {}{}\n", outcome.name, outcome.error, outcome.seconds,
               outcome.passed() ? "ok" : "FAILED", outcome.failure.empty() ? "" : ": " + outcome.failure);
  }
  fmt::print("{} of {} checks passed\n", std::ranges::count_if(outcomes, &Outcome::passed), outcomes.size());
  std::fflush(stdout);
}

}  // namespace

bool selftest(const SelftestOptions& options) {
  const ChosenDevice device = choose_device(options.device);
  suite::Checks checks = suite::all_checks();
  for (const auto& [name, check] : device.gpu ? suite::all_checks() : suite::Checks()) {
    checks[name + "_crowded"] = std::bind(check, suite::crowded_gpu_subject(*device.gpu, device.paths));
  }
  if (device.paths.block_scaled) checks.merge(suite::on_trial(*device.gpu, suite::block_scaled_checks()));
  std::erase_if(checks, [&](const auto& check) { return !suite::matches(check.first, options.only); });
  TimingReport timings = options.checks_only ? TimingReport() : TimingReport(device, options.only);
  if (checks.empty() && timings.empty())
    fail("--only {} matches nothing. Without it, every name is printed", options.only);

  const suite::Subject subject = subject_of(device);
  const std::string description = subject.make(suite::plan_for_rows(1, 64))->description();
  if (!options.json) fmt::print("Device: {} ({})\n", description, device.reason);

  const std::vector<Outcome> outcomes = suite::run_checks(checks, subject, checks_at_once(device));
  if (!options.json) print(outcomes);
  const bool passed = std::ranges::all_of(outcomes, &Outcome::passed);

  Json report{{"device", description}, {"passed", passed}, {"checks", to_json(outcomes)}};
  if (device.gpu) report["memory_bytes"] = device.gpu->chip.total_bytes;
  timings.run(!options.json, report);
  if (options.json) fmt::print("{}\n", report.dump(2));
  return passed;
}

}  // namespace dunlin
