#include "backend/cuda/probes/probe_test.h"

#ifndef DUNLIN_HAS_CUTE

TEST(Layouts, AreThoseOfCute) { GTEST_SKIP() << "needs the headers of CUTLASS and CUDA"; }

#else

#include <cute/arch/util.hpp>
#include <memory>
#include <random>

// On a host CuTe knows no shared addresses. The image of shared memory is aligned so that its low bits are one.
constexpr size_t kImageAlignment = 1 << 16;
#define cast_smem_ptr_to_uint(pointer) (reinterpret_cast<uintptr_t>(pointer) % kImageAlignment)

#include <cute/tensor.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>

#include "backend/cuda/library/block_scaled_gemm.h"

// Every place of an operand or a result comes from CuTe's traits. Small integers make the products exact.
namespace dunlin::cuda::probes {
namespace {

using cute::Int;
namespace gmma = cute::SM90::GMMA;

// Column-major, as CuTe numbers the places of a tile.
struct Integers {
  Integers(int row_count, int cols, unsigned seed) : rows(row_count), values(static_cast<size_t>(rows) * cols) {
    std::mt19937 random(seed);
    for (float& value : values) value = static_cast<float>(random() % 31) - 15;
  }

  uint16_t bits(int place, bool f16) const {
    return f16 ? cute::half_t(values[place]).raw() : cute::bfloat16_t(values[place]).raw();
  }

  int rows;
  std::vector<float> values;
};

// Of A times the transpose of B.
float product_at(int place, const Integers& a, const Integers& b) {
  float sum = 0;
  for (size_t k = 0; k < a.values.size() / a.rows; ++k) {
    sum += a.values[place % a.rows + k * a.rows] * b.values[place / a.rows + k * b.rows];
  }
  return sum;
}

template <class Operation>
void check_mma(bool f16) {
  using Traits = cute::MMA_Traits<Operation>;
  const Integers a(16, 16, 1), b(8, 16, 2), c(16, 8, 3);
  std::array<WarpLane, 32> lanes{};
  const auto sums = f16 ? &WarpLane::f16_sums : &WarpLane::bf16_sums;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) lanes[lane].a[i] = a.bits(typename Traits::ALayout{}(lane, i), f16);
    for (int i = 0; i < 4; ++i) lanes[lane].b[i] = b.bits(typename Traits::BLayout{}(lane, i), f16);
    for (int i = 0; i < 4; ++i) (lanes[lane].*sums)[i] = c.values[typename Traits::CLayout{}(lane, i)];
  }
  run_warp(lanes);
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int place = typename Traits::CLayout{}(lane, i);
      ASSERT_EQ((lanes[lane].*sums)[i], c.values[place] + product_at(place, a, b)) << lane << ' ' << i;
    }
  }
}

using Layouts = ProbeTest;

TEST_F(Layouts, OfMmaAreThoseOfCute) {
  check_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>(false);
  check_mma<cute::SM80_16x8x16_F32F16F16F32_TN>(true);
}

TEST_F(Layouts, OfMatrixLoadsAreThoseOfCute) {
  using Plain = cute::Copy_Traits<cute::SM75_U32x4_LDSM_N>;
  using Transposed = cute::Copy_Traits<cute::SM75_U16x8_LDSM_T>;
  static_assert(std::is_same_v<Plain::SrcLayout, Transposed::SrcLayout>);
  // Each number is its own place, in bits.
  std::array<WarpLane, 32> lanes{};
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) lanes[lane].row[i] = Plain::SrcLayout{}(lane, 16 * i);
    for (int i = 0; i < 2; ++i) lanes[lane].moved[i] = Plain::DstLayout{}(lane, 16 * i);
  }
  run_warp(lanes);
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) {
      ASSERT_EQ(lanes[lane].loaded[i], Plain::DstLayout{}(lane, 16 * i));
      ASSERT_EQ(lanes[lane].loaded_transposed[i], Transposed::DstLayout{}(lane, 16 * i));
    }
    for (int i = 0; i < 2; ++i) ASSERT_EQ(lanes[lane].moved[i], Transposed::DstLayout{}(lane, 16 * i));
  }
}

// Stores a matrix in CuTe's swizzled layout, and gives its descriptor for each step along k.
template <int kRows, gmma::Major kMajor>
std::array<Tile, kWgmmaSteps> store(const Integers& matrix, bool f16, uint16_t* place) {
  constexpr int kDepth = 16 * kWgmmaSteps;
  const auto layout =
      cute::tile_to_shape(gmma::Layout_SW128_Atom<uint16_t, kMajor>{}, cute::Shape<Int<kRows>, Int<kDepth> >{});
  auto tensor = cute::make_tensor(cute::make_smem_ptr(place), layout);
  for (int i = 0; i < kRows * kDepth; ++i) tensor(i) = matrix.bits(i, f16);
  std::array<Tile, kWgmmaSteps> tiles{};
  for (int step = 0; step < kWgmmaSteps; ++step) {
    const auto slice = cute::local_tile(tensor, cute::Shape<Int<kRows>, Int<16> >{}, cute::make_coord(0, step));
    const cute::GmmaDescriptor descriptor = gmma::make_gmma_desc<kMajor>(slice);
    const auto& fields = descriptor.bitfield;
    tiles[step] = {fields.start_address_ * 16, fields.stride_byte_offset_ * 16, fields.leading_byte_offset_ * 16,
                   descriptor.desc_};
  }
  return tiles;
}

template <size_t kIndex>
void check_wgmma() {
  constexpr WgmmaForm kForm = kWgmmaForms[kIndex];
  SCOPED_TRACE(kForm.width);
  struct alignas(kImageAlignment) Aligned : Warpgroup {};
  const auto data = std::make_unique<Aligned>();
  const Integers a(64, 16 * kWgmmaSteps, 4), b(kForm.width, 16 * kWgmmaSteps, 5);
  const auto a_tiles = store<64, gmma::Major::K>(a, kForm.f16, data->shared.data());
  const auto b_tiles = store<kForm.width, (kForm.transposed_b ? gmma::Major::MN : gmma::Major::K)>(
      b, kForm.f16, data->shared.data() + a.values.size());
  for (int step = 0; step < kWgmmaSteps; ++step) {
    data->a_tiles[step] = a_tiles[step];
    data->b_tiles[step] = b_tiles[step];
    data->a_tiles[step].descriptor = data->b_tiles[step].descriptor = 0;
    for (int i = 0; i < 128 * 8; ++i) {
      data->a[i / 8][step][i % 8] = a.bits(gmma::ALayout_64x16{}(i / 8, i % 8) + 64 * 16 * step, kForm.f16);
    }
  }
  for (auto& sums : data->sums) sums.fill(NAN);
  run_warpgroup(kIndex, *data);
  for (int step = 0; step < kWgmmaSteps; ++step) {
    EXPECT_EQ(data->a_tiles[step].descriptor, a_tiles[step].descriptor);
    EXPECT_EQ(data->b_tiles[step].descriptor, b_tiles[step].descriptor);
  }
  for (int thread = 0; thread < 128; ++thread) {
    for (int i = 0; i < kForm.width / 2; ++i) {
      ASSERT_EQ(data->sums[thread][i], product_at(gmma::CLayout_64xN<kForm.width>{}(thread, i), a, b))
          << thread << ' ' << i;
    }
  }
}

TEST_F(Layouts, OfWgmmaAreThoseOfCute) {
  if (!can_run_wgmma()) GTEST_SKIP() << "needs sm_90";
  []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    (check_wgmma<kIndex>(), ...);
  }(std::make_index_sequence<kWgmmaForms.size()>());
}

// Through the pointers that the library gets for the second of two groups, each of several tiles both ways.
template <WeightFormat kFormat, class Code>
void check_scaled_rows() {
  constexpr int kTokens = 300;
  constexpr int kOutputs = 320;
  constexpr int kDepth = 3 * kDepthMultiple;
  using Config = cutlass::detail::Sm1xxBlockScaledConfig<block_cols(kFormat)>;
  const auto shape = cute::make_shape(kTokens, kOutputs, kDepth, 1);
  std::vector<uint8_t> bytes(1 << 20);
  const ScaledRows rows{kFormat, kDepth, bytes.data(), bytes.data()};
  const std::array<TokenSpan, 2> spans{{{0, 5, 0}, {5, kTokens, kScaleTileRows}}};
  const GroupedProduct product{rows, rows, {nullptr, kOutputs, 0}, 2, spans.data()};
  const GroupOperands group(product, 1);

  const auto expect_scales = [&](const auto& layout, const uint8_t* scales, int first_row, int count) {
    for (int i = 0; i < count * kDepth; i += 7) {
      ASSERT_EQ(rows.scales + rows.scale_index(first_row + i / kDepth, i % kDepth),
                scales + layout(i / kDepth, i % kDepth, 0));
    }
    EXPECT_EQ(cute::cosize(layout), rows.scale_index(round_up(count, kScaleTileRows), 0));
  };
  expect_scales(Config::tile_atom_to_shape_SFA(shape), group.token_scales, spans[1].first_scale_row, kTokens);
  expect_scales(Config::tile_atom_to_shape_SFB(shape), group.weight_scales, product.first_weight_row(1), kOutputs);

  const auto codes = cute::make_tensor(cute::recast_ptr<const Code>(group.token_codes),
                                       cute::make_shape(kTokens, kDepth), cute::LayoutRight());
  for (int code = 0; code < 0x7F; ++code) {
    const int col = 2 * code + 1;
    bytes[rows.code_index(spans[1].first + code, col)] = code;
    EXPECT_EQ(static_cast<float>(Code(codes(code, col))),
              kFormat == WeightFormat::kMxfp8 ? e4m3_to_float(code) : e2m1_to_float(code >> 4));
  }
}

TEST_F(Layouts, OfBlockScaledOperandsAreThoseOfCutlass) {
  check_scaled_rows<WeightFormat::kMxfp8, cutlass::float_e4m3_t>();
  check_scaled_rows<WeightFormat::kNvfp4, cutlass::float_e2m1_t>();
}

}  // namespace
}  // namespace dunlin::cuda::probes

#endif
