#include "backend/samplers.h"

#include "backend/cuda/emulator/machine.h"
#include "backend/cuda/module.h"

namespace dunlin::suite {

std::map<std::string, Subject> samplers() {
  cuda::emulator::emulate(cuda::emulator::machine_from_environment());
  const auto make = [](const BackendPlan& plan) {
    return dunlin_cuda_module(cuda::kModuleVersion)->make_backend(0, plan, {});
  };
  return {{"cuda", {make, kBf16Roundoff}}};
}

int affordable_draws() { return 150; }

}  // namespace dunlin::suite
