#include "backend/cuda/probes/probes.h"

#include <algorithm>
#include <bit>
#include <exception>
#include <utility>

#include "backend/cuda/hardware/arithmetic.cuh"
#include "backend/cuda/hardware/wgmma.cuh"

namespace dunlin::cuda::probes {
namespace {

constexpr int kArithmeticThreads = 256;

template <class Data>
struct Given {
  Data* data;
};

template <class Data>
void run_on_copy(void (*kernel)(Given<Data>), const LaunchShape& shape, Data& data) {
  const auto copy = std::static_pointer_cast<Data>(allocate_on_device(sizeof(Data)));
  Stream stream;
  stream.copy(copy.get(), &data, sizeof(Data));
  launch(stream, kernel, shape, {copy.get()});
  stream.copy(&data, copy.get(), sizeof(Data));
  stream.wait();
}

DUNLIN_KERNEL(kWarpSize, 1) warp_kernel(const Given<std::array<WarpLane, kWarpSize>> given) {
  wait_for_earlier_kernels();
  WarpLane& lane = (*given.data)[thread_index()];
  const auto a = std::bit_cast<Fragment>(lane.a);
  const auto b = std::bit_cast<uint2>(lane.b);
  mma<Half::kBf16>(lane.bf16_sums, a, b.x, b.y);
  mma<Half::kF16>(lane.f16_sums, a, b.x, b.y);

  Halves* row = shared_memory<Halves>() + thread_index() * 5 % kWarpSize;
  *row = lane.row;
  sync_warp();
  lane.loaded = std::bit_cast<Halves>(load_matrices(row));
  lane.loaded_transposed = std::bit_cast<Halves>(load_matrices<true>(row));
  lane.moved = std::bit_cast<decltype(lane.moved)>(transpose_matrix(std::bit_cast<uint32_t>(lane.moved)));
}

DUNLIN_DEVICE uint64_t describe(Tile& tile) {
  const uint8_t* shared = shared_memory<uint8_t>();
  const uint64_t descriptor = swizzled_tile(shared + tile.offset, tile.stride_bytes, tile.leading_bytes);
  tile.descriptor = descriptor - shared_address(shared) / 16;
  return descriptor;
}

template <int kN, Half kType, bool kTransposedB, bool kSharedA>
DUNLIN_KERNEL(kWarpgroupSize, 1)
warpgroup_kernel(const Given<Warpgroup> given) {
  Warpgroup* data = given.data;
  wait_for_earlier_kernels();
  if (!has_wgmma()) return;
  for (size_t i = thread_index(); i < data->shared.size(); i += kWarpgroupSize) {
    shared_memory<uint16_t>()[i] = data->shared[i];
  }
  fence_async_proxy();
  sync_block();

  auto* sums = reinterpret_cast<Sums*>(data->sums[thread_index()].data());
  Sums c[kN / 8];
  DUNLIN_UNROLL
  for (int i = 0; i < kN / 8; ++i) c[i] = sums[i];
  DUNLIN_UNROLL
  for (int step = 0; step < kWgmmaSteps; ++step) {
    const auto a = std::bit_cast<Fragment>(data->a[thread_index()][step]);
    const uint64_t a_tile = describe(data->a_tiles[step]);
    const uint64_t b_tile = describe(data->b_tiles[step]);
    begin_wgmma();
    if constexpr (kSharedA) {
      wgmma<kN, kType, kTransposedB>(c, a_tile, b_tile, step > 0);
    } else {
      wgmma<kN, kType, kTransposedB>(c, a, b_tile, step > 0);
    }
    commit_wgmma();
    wait_for_wgmma<0>();
  }
  DUNLIN_UNROLL
  for (int i = 0; i < kN / 8; ++i) {
    pin_registers(c[i]);
    sums[i] = c[i];
  }
}

template <size_t... kForms>
auto warpgroup_kernels(std::index_sequence<kForms...> /*forms*/) {
  return std::array<void (*)(Given<Warpgroup>), sizeof...(kForms)>{
      warpgroup_kernel<kWgmmaForms[kForms].width, (kWgmmaForms[kForms].f16 ? Half::kF16 : Half::kBf16),
                       kWgmmaForms[kForms].transposed_b, kWgmmaForms[kForms].shared_a>...};
}

DUNLIN_KERNEL(kArithmeticThreads, 1) arithmetic_kernel(const Given<ArithmeticCases> given) {
  wait_for_earlier_kernels();
  Arithmetic& own = (*given.data)[block_index().x * kArithmeticThreads + thread_index()];
  own.bf16_pair = bf16_pair(own.x, own.y);
  own.f16_pair = f16_pair(own.x, own.y);
  own.e4m3_pair = e4m3_pair(own.x, own.y);
  own.exp2 = fast_exp2(own.x);
  own.inverse = fast_inverse(own.x);
  own.bf16_products = multiply_bf16_pairs(own.u, own.v);
  own.f16_products = multiply_f16_pairs(own.u, own.v);
  own.picked = pick_bytes(own.u, own.v, bits_of(own.x));
  own.widened_f16 = f16_to_float(own.u);
  own.widened_e4m3 = e4m3_to_f16_pair(own.u);
  own.both_high = both_halves<1>(own.u);
}

}  // namespace

std::string why_not_runnable() {
  try {
    const int architecture = describe_device(0).architecture;
    const std::vector<int> compiled = compiled_architectures();
    return std::ranges::count(compiled, architecture) > 0 ? "" : "not compiled for sm_" + std::to_string(architecture);
  } catch (const std::exception& error) {
    return std::string("needs a GPU: ") + error.what();
  }
}

bool can_run_wgmma() { return describe_device(0).architecture == 90; }

void run_warp(std::array<WarpLane, kWarpSize>& lanes) {
  run_on_copy(warp_kernel, {{}, kWarpSize, kWarpSize * sizeof(Halves)}, lanes);
}

void run_warpgroup(size_t form, Warpgroup& warpgroup) {
  const auto kernels = warpgroup_kernels(std::make_index_sequence<kWgmmaForms.size()>());
  run_on_copy(kernels.at(form), {{}, kWarpgroupSize, sizeof(warpgroup.shared)}, warpgroup);
}

void run_arithmetic(ArithmeticCases& cases) {
  run_on_copy(arithmetic_kernel, {{static_cast<int>(cases.size()) / kArithmeticThreads}, kArithmeticThreads}, cases);
}

}  // namespace dunlin::cuda::probes
