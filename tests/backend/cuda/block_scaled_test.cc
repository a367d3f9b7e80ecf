#include "backend/cuda/products/block_scaled.h"

#include <gmock/gmock.h>

#include "backend/cuda/emulated_subjects.h"
#include "selftest/block_scaled_checks.h"
#include "selftest/linear_checks.h"
#include "selftest/random_weights.h"
#include "selftest/start_check.h"

namespace dunlin::suite {
namespace {

using enum WeightFormat;
using cuda::emulator::Machine;
using cuda::emulator::Mistake;
using testing::HasSubstr;

// Ties go to the even code.
float nearest_e2m1(float value) {
  uint8_t best = 0;
  for (uint8_t code = 1; code < 8; ++code) {
    const float gain =
        std::abs(e2m1_to_float(best) - std::abs(value)) - std::abs(e2m1_to_float(code) - std::abs(value));
    if (gain > 0 || (gain == 0 && code % 2 == 0)) best = code;
  }
  return std::copysign(e2m1_to_float(best), value);
}

// Quantises `in` on the emulator, and reads it back through an identity matrix.
std::vector<float> quantised(WeightFormat format, const std::vector<float>& in, float input_scale = 1) {
  constexpr int kDepth = 64;
  Weights identity(format, kDepth, kDepth);
  std::ranges::fill(identity.scales, format == kMxfp8 ? 127 : float_to_e4m3(1));
  for (size_t place = 0; place < size_t{kDepth} * kDepth; place += kDepth + 1) {
    identity.codes[format == kMxfp8 ? place : place / 2] = format == kMxfp8 ? float_to_e4m3(1) : 2 << place % 2 * 4;
  }
  identity.view.input_scale = input_scale;
  return run_linear(emulated_subject({.architecture = 100}, kOnTrial).make, {identity.view}, in);
}

float largest_of_block(const std::vector<float>& values, size_t index, size_t block) {
  float largest = 0;
  for (const float value : std::span(values).subspan(index / block * block, block)) {
    largest = std::max(largest, std::abs(value));
  }
  return largest;
}

TEST(BlockScaledActivations, Nvfp4IsModelOptsWhereTheInputScaleCoversIt) {
  constexpr float kInputScale = 0.0123F;
  const std::vector<float> in = rounded_to_bf16(Random(1).normal(2048));
  std::vector<float> expected(in.size());
  for (size_t i = 0; i < in.size(); ++i) {
    const float step = e4m3_to_float(float_to_e4m3(largest_of_block(in, i, 16) / (6 * kInputScale))) * kInputScale;
    expected[i] = nearest_e2m1(in[i] / step) * step;
  }
  EXPECT_THAT(quantised(kNvfp4, in, kInputScale), testing::Pointwise(testing::FloatEq(), expected));
  // That scale would saturate everything, and this one would leave only zeros.
  EXPECT_THAT(quantised(kNvfp4, in, kInputScale * 0x1p-30F), testing::Pointwise(testing::FloatEq(), expected));
  EXPECT_THAT(quantised(kNvfp4, in, kInputScale * 0x1p30F), testing::Pointwise(testing::FloatEq(), expected));
}

TEST(BlockScaledActivations, Nvfp4TiesGoToTheEvenCode) {
  std::vector<float> in(128);
  std::vector<float> expected(in.size());
  for (size_t i = 0; i < in.size(); ++i) {
    in[i] = i % 16 == 0 ? 6 : static_cast<float>(i % 49) / 4 - 6;
    expected[i] = nearest_e2m1(in[i]);
  }
  EXPECT_EQ(quantised(kNvfp4, in), expected);
}

TEST(BlockScaledActivations, Mxfp8TakesTheLeastScaleThatDoesNotSaturate) {
  std::vector<float> in = rounded_to_bf16(Random(2).normal(2048));
  // The first block just fits under a scale of 1, and so keeps its least value. The second does not.
  in[0] = 448;
  in[32] = 450;
  in[1] = in[33] = 0x1p-9F;
  std::vector<float> expected(in.size());
  for (size_t i = 0; i < in.size(); ++i) {
    const float scale = std::exp2(std::ceil(std::log2(largest_of_block(in, i, 32) / kE4m3Max)));
    expected[i] = e4m3_to_float(float_to_e4m3(in[i] / scale)) * scale;
  }
  EXPECT_EQ(quantised(kMxfp8, in), expected);
}

// With the shapes of M3.
class BlockScaledChoice : public testing::Test {
 protected:
  static constexpr int kHidden = 6144;
  static constexpr int kWidth = 3072;

  static cuda::BlockScaledProducts on(int architecture, int multiprocessors) {
    cuda::Arena arena(cuda::Arena::Kind::kCounting);
    return {Machine{.architecture = architecture, .multiprocessors = multiprocessors}.chip(),
            {.block_scaled = true},
            plan_for_rows(16384, 8192, 5 * kWidth, 4, 128),
            arena,
            nullptr,
            0};
  }

  static cuda::PackedMatrix matrix(WeightFormat first, WeightFormat second) {
    return {{{{nullptr, first, 8192}, {nullptr, second, 1664}}}, 9856, kHidden};
  }

  static cuda::StepShape prefill(int rows) { return {.view = {.rows = rows}}; }

  const cuda::BlockScaledProducts b200 = on(100, 148);
  const cuda::BlockScaledProducts rtx_pro_6000 = on(120, 188);
};

TEST_F(BlockScaledChoice, LinearLayersNeedHundredsOfRowsAndOneQuantisedFormat) {
  for (const auto* chip : {&b200, &rtx_pro_6000}) {
    EXPECT_FALSE(chip->takes(prefill(64), matrix(kMxfp8, kMxfp8)));
    EXPECT_TRUE(chip->takes(prefill(2048), matrix(kMxfp8, kMxfp8)));
    EXPECT_TRUE(chip->takes(prefill(2048), matrix(kNvfp4, kNvfp4)));
    EXPECT_FALSE(chip->takes(prefill(2048), matrix(kBf16, kBf16)));
    EXPECT_FALSE(chip->takes(prefill(2048), matrix(kMxfp8, kNvfp4)));
    EXPECT_FALSE(chip->takes({.view = {.rows = 2048}, .decoding = true}, matrix(kMxfp8, kMxfp8)));
  }
}

TEST_F(BlockScaledChoice, RoutedExpertsNeedThousandsAndMoreWhereMemoryIsSlow) {
  const cuda::MlpDirectory layer{.routed_count = 128, .routed_shape = {kNvfp4, kNvfp4, kWidth, kHidden}};
  const auto takes = [&](const cuda::BlockScaledProducts& chip, int rows) {
    return chip.takes(prefill(rows), layer, {.cols = 4});
  };
  EXPECT_FALSE(takes(b200, 1024));
  EXPECT_TRUE(takes(b200, 4096));
  EXPECT_FALSE(takes(rtx_pro_6000, 4096));
  EXPECT_TRUE(takes(rtx_pro_6000, 16384));
}

class BlockScaledStart : public testing::Test {
 protected:
  ~BlockScaledStart() override { cuda::emulator::emulate({}); }

  // Whether the path survives the start-up check.
  bool survives(WeightFormat format, std::optional<Mistake> mistake) {
    cuda::emulator::emulate(
        {.architecture = 120, .makes_mistake = [=](Mistake offered, const cuda::Site&) { return offered == mistake; }});
    const cuda::Module* module = dunlin_cuda_module(cuda::kModuleVersion);
    const Gpu gpu{module, 0, module->devices().at(0)};
    const KernelUse use{plan_for_rows(1, 64), {kBf16}, {format}, 64};
    testing::internal::CaptureStderr();
    const cuda::FastPaths paths = check_gpu(gpu, fast_paths_of(gpu.chip), use, 1);
    log = testing::internal::GetCapturedStderr();
    EXPECT_FALSE(paths.block_scaled_on_trial);
    return paths.block_scaled;
  }

  std::string log;
};

TEST_F(BlockScaledStart, ASoundLibraryIsKept) {
  EXPECT_TRUE(survives(kNvfp4, {}));
  EXPECT_THAT(log, HasSubstr("the block-scaled kernels passed"));
}

TEST_F(BlockScaledStart, AWrongResultTurnsThePathOff) {
  EXPECT_FALSE(survives(kNvfp4, Mistake::kMisreadScales));
  EXPECT_THAT(log, testing::AllOf(HasSubstr("The block-scaled kernels failed"), HasSubstr("block_scaled_linear"),
                                  HasSubstr("block_scaled_experts"), HasSubstr("the portable kernels passed")));
}

TEST_F(BlockScaledStart, ARefusalTurnsThePathOff) {
  EXPECT_FALSE(survives(kMxfp8, Mistake::kRefuseProduct));
  EXPECT_THAT(log, testing::AllOf(HasSubstr("refused a product in MXFP8"), HasSubstr("the portable kernels passed")));
}

TEST_F(BlockScaledStart, AModelInBf16DoesWithoutIt) {
  EXPECT_FALSE(survives(kBf16, Mistake::kRefuseProduct));
  EXPECT_THAT(log, testing::Not(HasSubstr("failed")));
}

}  // namespace
}  // namespace dunlin::suite
