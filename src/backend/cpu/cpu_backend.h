#pragma once

#include "backend/backend.h"

namespace dunlin {

// Vector kernels for the best instruction set of this machine. Caches are BF16 or FP8.
std::unique_ptr<Backend> make_cpu_backend(const BackendPlan& plan, int threads);

}  // namespace dunlin
