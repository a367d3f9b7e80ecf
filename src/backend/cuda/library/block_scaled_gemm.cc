#include "backend/cuda/library/block_scaled_gemm.h"

#include <cuda_runtime_api.h>

#include "backend/cuda/library/cutlass_kernels.h"
#include "base/error.h"

// The one driver function that CuTe calls directly. The module must load where there is no driver, so it links none.
// NOLINTNEXTLINE(readability-identifier-naming): the driver's name
extern "C" [[gnu::visibility("hidden")]] int cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }

namespace dunlin::cuda {

void multiply_block_scaled([[maybe_unused]] Stream& stream, const LibraryPlace& place, const GroupedProduct& product) {
  const char* refusal = "the module was built without its kernels for this chip";
#ifdef DUNLIN_CUTLASS_SM100
  if (place.architecture / 10 == 10) refusal = multiply_on_sm100(stream, place, product);
#endif
#ifdef DUNLIN_CUTLASS_SM120
  if (place.architecture == 120) refusal = multiply_on_sm120(stream, place, product);
#endif
  if (refusal == nullptr) return;
  fail("CUTLASS refused a product in {} on sm_{}: {}", name_of(product.weights.format), place.architecture, refusal);
}

}  // namespace dunlin::cuda
