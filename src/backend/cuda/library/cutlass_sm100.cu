#include "backend/cuda/library/cutlass_grouped.cuh"

namespace dunlin::cuda {

struct Sm100 {
  using Chip = cutlass::arch::Sm100;
  static constexpr int kSharedBytes = 227 << 10;
  static constexpr int kLeastStages = 4;
  // Two tiles of sums overlap by this many columns of tensor memory, which frees them for the scales. The automatic
  // choice is twice as wide, and in float32 would leave the operands one or two stages.
  using EpilogueTile = cute::Shape<cute::_128, cute::_64>;
};

// Mostly dense layers, whose many tokens fill the tile of a pair of multiprocessors.
struct Sm100Mxfp8 : Sm100, Mxfp8Operands {
  using Tile = cute::Shape<cute::_256, cute::_256, cute::_128>;
  using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;
  using Schedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmMxf8f6f4Sm100;
  using EpilogueSchedule = cutlass::epilogue::PtrArrayTmaWarpSpecialized2Sm;
};

// Mostly routed experts, with a few hundred tokens each.
struct Sm100Nvfp4 : Sm100, Nvfp4Operands {
  using Tile = cute::Shape<cute::_128, cute::_256, cute::_128>;
  using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
  using Schedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmNvf4Sm100;
  using EpilogueSchedule = cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm;
};

const char* multiply_on_sm100(Stream& stream, const LibraryPlace& place, const GroupedProduct& product) {
  return product.weights.format == WeightFormat::kMxfp8 ? multiply_with_cutlass<Sm100Mxfp8>(stream, place, product)
                                                        : multiply_with_cutlass<Sm100Nvfp4>(stream, place, product);
}

}  // namespace dunlin::cuda
