#include "backend/cuda/library/matmul_library.h"

#include "base/error.h"

namespace dunlin::cuda {

MatmulLibrary open_matmul_library(int /*size*/, Arena& /*arena*/) { fail("the emulator has no cuBLASLt"); }

}  // namespace dunlin::cuda
