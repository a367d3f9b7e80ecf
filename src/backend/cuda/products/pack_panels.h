#pragma once

#include "backend/cuda/runtime.h"
#include "base/matrix.h"

namespace dunlin::cuda {

// Repacks a matrix that lies on the device as checkpoints store it, aligned to four bytes.
void pack_panels(Stream& stream, const MatrixView& source, uint8_t* panels);

}  // namespace dunlin::cuda
