#include "base/numbers.h"

#include <gmock/gmock.h>

#include <vector>

#include "base/matrix.h"

namespace dunlin {
namespace {

TEST(E4m3, HasThePublishedLandmarks) {
  EXPECT_EQ(e4m3_to_float(0x01), 0x1p-9F);
  EXPECT_EQ(e4m3_to_float(0x08), 0x1p-6F);
  EXPECT_EQ(e4m3_to_float(0x38), 1);
  EXPECT_EQ(e4m3_to_float(0xFE), -448);
  EXPECT_TRUE(std::isnan(e4m3_to_float(0xFF)));
  EXPECT_EQ(float_to_e4m3(1e9), 0x7E);
}

TEST(E4m3, RoundsToNearestWithTiesToEven) {
  for (int code = 0; code < 0x7E; ++code) {
    const float middle = (e4m3_to_float(code) + e4m3_to_float(code + 1)) / 2;
    EXPECT_EQ(float_to_e4m3(std::nextafter(middle, 0.0F)), code);
    EXPECT_EQ(float_to_e4m3(middle), code + code % 2);
    EXPECT_EQ(float_to_e4m3(-std::nextafter(middle, 1e3F)), 0x80 + code + 1);
  }
}

TEST(Bf16, RoundsToNearestWithTiesToEven) {
  EXPECT_EQ(bf16_to_float(float_to_bf16(1 + 0x1p-8F)), 1);
  EXPECT_EQ(bf16_to_float(float_to_bf16(1 + 0x3p-8F)), 1 + 0x1p-6F);
  EXPECT_TRUE(std::isnan(bf16_to_float(float_to_bf16(std::bit_cast<float>(0x7F800001)))));
}

TEST(MatrixView, Nvfp4HasTheEvenColumnInTheLowNibble) {
  std::vector<uint8_t> codes(16);
  codes[0] = 0xF1;
  codes[8] = 0x03;
  const std::vector<uint8_t> scales{0x38, 0x40};
  std::vector<float> values(32);
  MatrixView{WeightFormat::kNvfp4, 1, 32, codes.data(), scales.data(), 10}.decode_row(0, values);
  EXPECT_THAT((std::vector{values[0], values[1], values[16]}), testing::ElementsAre(5, -60, 30));
}

}  // namespace
}  // namespace dunlin
