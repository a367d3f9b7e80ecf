#include "backend/cuda/library/cutlass_grouped.cuh"

namespace dunlin::cuda {

template <class Operands>
struct Sm120 : Operands {
  using Chip = cutlass::arch::Sm120;
  static constexpr int kSharedBytes = 99 << 10;
  static constexpr int kLeastStages = 2;
  using EpilogueTile = cutlass::epilogue::collective::EpilogueTileAuto;
  using Tile = cute::Shape<cute::_128, cute::_128, cute::_128>;
  using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
  using Schedule = cutlass::gemm::collective::KernelScheduleAuto;
  using EpilogueSchedule = cutlass::epilogue::collective::EpilogueScheduleAuto;
};

const char* multiply_on_sm120(Stream& stream, const LibraryPlace& place, const GroupedProduct& product) {
  return product.weights.format == WeightFormat::kMxfp8
             ? multiply_with_cutlass<Sm120<Mxfp8Operands>>(stream, place, product)
             : multiply_with_cutlass<Sm120<Nvfp4Operands>>(stream, place, product);
}

}  // namespace dunlin::cuda
