#pragma once

#include "backend/backend.h"

namespace dunlin {

// The truth: plain float32 loops, in which a row's result does not depend on the rest of its step.
std::unique_ptr<Backend> make_reference_backend(const BackendPlan& plan, int threads);

}  // namespace dunlin
