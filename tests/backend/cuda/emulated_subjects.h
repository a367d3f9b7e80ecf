#pragma once

#include "backend/cuda/emulator/machine.h"
#include "backend/cuda/views.h"
#include "selftest/suite.h"

namespace dunlin::suite {

Subject emulated_subject(const cuda::emulator::Machine& machine, cuda::FastPaths paths);

}  // namespace dunlin::suite
