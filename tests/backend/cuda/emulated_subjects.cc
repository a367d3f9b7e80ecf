#include "backend/cuda/emulated_subjects.h"

#include "backend/cuda/module.h"
#include "backend/cuda/subjects.h"
#include "backend/samplers.h"
#include "selftest/block_scaled_checks.h"
#include "selftest/runner.h"

namespace dunlin::suite {

Subject emulated_subject(const cuda::emulator::Machine& machine, cuda::FastPaths paths) {
  const auto make = [=](const BackendPlan& plan) {
    cuda::emulator::emulate(machine);
    return dunlin_cuda_module(cuda::kModuleVersion)->make_backend(0, plan, options_for_checks(paths));
  };
  return {make, kBf16Roundoff};
}

std::map<std::string, Subject> cuda_subjects() {
  std::map<std::string, Subject> subjects;
  const auto add = [&](const std::string& name, int architecture, cuda::FastPaths paths = {}) {
    cuda::emulator::Machine machine = cuda::emulator::machine_from_environment();
    machine.architecture = architecture;
    machine.seed = machine.seed * 8 + subjects.size();
    subjects.emplace(name, emulated_subject(machine, paths));
  };
  add("sm80", 80);
  add("sm90", 90);
  add("sm90wgmma", 90, {.wgmma = true});
  add("sm120", 120, {.block_scaled = true});
  return subjects;
}

std::optional<Subject> block_scaled_subject() {
  cuda::emulator::Machine machine = cuda::emulator::machine_from_environment();
  machine.architecture = 120;
  return emulated_subject(machine, kOnTrial);
}

std::map<std::string, Subject> samplers() { return {{"cuda", cuda_subjects().at("sm90")}}; }

int affordable_draws() { return 150; }

}  // namespace dunlin::suite
