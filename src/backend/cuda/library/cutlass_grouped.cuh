#pragma once

// clang-format off: the builders need what comes before them
#include <cutlass/cutlass.h>
#include <cute/tensor.hpp>
#include <cutlass/gemm/dispatch_policy.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
// clang-format on

#include "backend/cuda/hardware/threads.cuh"
#include "backend/cuda/library/cutlass_kernels.h"

// A GroupedProduct as CUTLASS's grouped GEMM: tokens are its A, and weights its B.
namespace dunlin::cuda {

struct Mxfp8Operands {
  using Pair = cutlass::mx_float8_t<cutlass::float_e4m3_t>;
  static constexpr WeightFormat kFormat = WeightFormat::kMxfp8;
};

struct Nvfp4Operands {
  using Pair = cutlass::nv_float4_t<cutlass::float_e2m1_t>;
  static constexpr WeightFormat kFormat = WeightFormat::kNvfp4;
};

// `Choice` has the operands, the chip, its shared memory, the tiles, the cluster and the schedules.
template <class Choice>
struct CutlassGemm {
  using RowMajor = cutlass::layout::RowMajor;
  using Pair = typename Choice::Pair;
  using Operation = cutlass::arch::OpClassBlockScaledTensorOp;
  using Shape = cute::Shape<int, int, int>;
  static constexpr int kCodeAlignment = 128 / cute::sizeof_bits_v<typename Pair::DataType>;
  static constexpr int kSumAlignment = 4;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      typename Choice::Chip, Operation, typename Choice::Tile, typename Choice::Cluster, typename Choice::EpilogueTile,
      float, float, void, RowMajor*, kSumAlignment, float, RowMajor*, kSumAlignment,
      typename Choice::EpilogueSchedule>::CollectiveOp;
  using Stages = cutlass::gemm::collective::StageCountAutoCarveout<int{sizeof(typename Epilogue::SharedStorage)}>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      typename Choice::Chip, Operation, Pair, RowMajor*, kCodeAlignment, Pair, cutlass::layout::ColumnMajor*,
      kCodeAlignment, float, typename Choice::Tile, typename Choice::Cluster, Stages,
      typename Choice::Schedule>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<Shape>, Mainloop, Epilogue>;
  using Adapter = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

  // The automatic count of stages overlooks padding, and the driver would only refuse at run time.
  static_assert(Kernel::SharedStorageSize <= Choice::kSharedBytes);
  static_assert(Mainloop::DispatchPolicy::Stages >= Choice::kLeastStages);
  static_assert(Mainloop::Sm1xxBlkScaledConfig::SFVecSize == block_cols(Choice::kFormat));
};

// What the kernel reads of each group.
template <class Choice>
struct GroupTables {
  using Gemm = CutlassGemm<Choice>;
  using Code = typename Gemm::Mainloop::ArrayElementA;
  using Scale = typename Gemm::Mainloop::ElementSF;
  template <class T>
  using Table = T[kMostGroups];

  Table<typename Gemm::Shape> shapes;
  Table<const Code*> token_codes, weight_codes;
  Table<const Scale*> token_scales, weight_scales;
  Table<float*> sums;
  Table<typename Gemm::Kernel::InternalStrideA> token_strides;
  Table<typename Gemm::Kernel::InternalStrideB> weight_strides;
  Table<typename Gemm::Kernel::InternalStrideD> sum_strides;
  Table<typename Gemm::Mainloop::InternalLayoutSFA> token_layouts;
  Table<typename Gemm::Mainloop::InternalLayoutSFB> weight_layouts;
};

struct DescribeJob {
  GroupedProduct product;
  void* tables;
};

template <class Choice>
DUNLIN_KERNEL(kMostGroups, 1)
describe_kernel(const DescribeJob job) {
  using Tables = GroupTables<Choice>;
  using Config = typename CutlassGemm<Choice>::Mainloop::Sm1xxBlkScaledConfig;
  wait_for_earlier_kernels();
  const int group = thread_index();
  if (group >= job.product.groups) return;
  const GroupOperands operands(job.product, group);
  const int outputs = job.product.sums.cols;
  const int depth = job.product.tokens.depth;
  const auto row_stride = [](int64_t stride) { return cute::make_stride(stride, cute::_1{}, cute::_0{}); };

  Tables& tables = *static_cast<Tables*>(job.tables);
  tables.shapes[group] = cute::make_shape(operands.rows, outputs, depth);
  tables.token_codes[group] = reinterpret_cast<const typename Tables::Code*>(operands.token_codes);
  tables.weight_codes[group] = reinterpret_cast<const typename Tables::Code*>(operands.weight_codes);
  tables.token_scales[group] = reinterpret_cast<const typename Tables::Scale*>(operands.token_scales);
  tables.weight_scales[group] = reinterpret_cast<const typename Tables::Scale*>(operands.weight_scales);
  tables.sums[group] = operands.sums;
  tables.token_strides[group] = row_stride(depth);
  tables.weight_strides[group] = row_stride(depth);
  tables.sum_strides[group] = row_stride(job.product.sums.stride);
  // A group without tokens gets no tile, but the first group's layouts serve as the pattern for all.
  const auto shape = cute::make_shape(operands.rows > 0 ? operands.rows : 1, outputs, depth, 1);
  tables.token_layouts[group] = Config::tile_atom_to_shape_SFA(shape);
  tables.weight_layouts[group] = Config::tile_atom_to_shape_SFB(shape);
}

// All groups have the same depth, as some of these kernels keep the extents of their first tile's.
template <class Choice>
const char* multiply_with_cutlass(Stream& stream, const LibraryPlace& place, const GroupedProduct& product) {
  using Adapter = typename CutlassGemm<Choice>::Adapter;
  static_assert(sizeof(GroupTables<Choice>) <= LibraryPlace::kShareBytes);
  auto* tables = reinterpret_cast<GroupTables<Choice>*>(place.workspace);

  typename Adapter::Arguments arguments{};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
  arguments.problem_shape = {product.groups, tables->shapes, nullptr};
  arguments.mainloop = {tables->token_codes,  tables->token_strides, tables->weight_codes,  tables->weight_strides,
                        tables->token_scales, tables->token_layouts, tables->weight_scales, tables->weight_layouts};
  arguments.epilogue.thread.alpha = 1;
  arguments.epilogue.thread.beta = 0;
  arguments.epilogue.ptr_D = tables->sums;
  arguments.epilogue.dD = tables->sum_strides;
  arguments.hw_info.sm_count = place.multiprocessors;
  if (product.groups > kMostGroups) return "too many groups";
  if (Adapter::get_workspace_size(arguments) > place.workspace_bytes() - LibraryPlace::kShareBytes) {
    return "it needs a larger workspace than planned";
  }
  cutlass::Status status = Adapter::can_implement(arguments);
  if (status != cutlass::Status::kSuccess) return cutlassGetStatusString(status);

  launch(stream, describe_kernel<Choice>, {{1}, kMostGroups}, DescribeJob{product, tables});
  // It must not start early: its scheduler reads the shapes before it waits for earlier kernels.
  status = Adapter().run(arguments, place.workspace + LibraryPlace::kShareBytes,
                         static_cast<cudaStream_t>(stream.handle()), nullptr, /*launch_with_pdl=*/false);
  return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
}

}  // namespace dunlin::cuda
