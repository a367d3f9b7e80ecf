#pragma once

#include <memory>

#include "backend/cuda/module.h"

namespace dunlin::cuda {

std::unique_ptr<DeviceBackend> make_cuda_backend(int device, const BackendPlan& plan, const BackendOptions& options);

// What that takes of the device's memory before any tensor or weight is made. Touches no device.
uint64_t cuda_backend_bytes(const Chip& chip, const BackendPlan& plan, const BackendOptions& options);

}  // namespace dunlin::cuda
