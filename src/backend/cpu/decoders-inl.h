// Decodes one vector of a tile to the type that the target multiplies. Every weight comes out exactly: a block-scaled
// E4M3 or E2M1 value has at most six significant bits, and BF16 has eight.
//
// A decoder's scale(bytes) prepares the scales of a panel. A chunk has kParts parts that share no work, and
// decode(part, codes, scale, use) calls use(step, weights) for each step of one. Highway includes this file once for
// each target.
#if defined(DUNLIN_CPU_DECODERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DUNLIN_CPU_DECODERS_INL_H
#undef DUNLIN_CPU_DECODERS_INL_H
#else
#define DUNLIN_CPU_DECODERS_INL_H
#endif

#include <hwy/highway.h>

#include <array>

#include "backend/cpu/tile_layout.h"
#include "base/numbers.h"

HWY_BEFORE_NAMESPACE();
namespace dunlin::cpu::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kF32;
constexpr hn::ScalableTag<uint32_t> kU32;
constexpr hn::ScalableTag<int32_t> kI32;
constexpr hn::ScalableTag<uint16_t> kU16;
constexpr hn::ScalableTag<uint8_t> kU8;
using F32 = hn::Vec<decltype(kF32)>;
using U32 = hn::Vec<decltype(kU32)>;
using U16 = hn::Vec<decltype(kU16)>;

constexpr int kLanes = static_cast<int>(hn::MaxLanes(kF32));
constexpr size_t kVectorBytes = sizeof(float) * kLanes;
// With six rows, as many accumulators as the registers hold: AVX-512 and NEON have 32, and the others 16.
constexpr int kPanels = kLanes >= 16 || HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr TileLayout kTile{kLanes, kLanes * kPanels, HWY_ARCH_X86 != 0 && HWY_NATIVE_DOT_BF16 != 0};
// One step of a product takes 32 bits of each operand row.
constexpr int kStepDepth = kTile.paired ? 2 : 1;

template <Encoding E>
struct Decoder;

HWY_INLINE U32 load_words(const uint8_t* bytes) { return hn::BitCast(kU32, hn::Load(kU8, bytes)); }

HWY_INLINE U32 widen_bytes(const uint8_t* bytes) {
  return hn::PromoteTo(kU32, hn::LoadU(hn::Rebind<uint8_t, decltype(kU32)>(), bytes));
}

struct Unscaled {
  static constexpr int kParts = 1;
  static HWY_INLINE int scale(const uint8_t*) { return 0; }
};

#if HWY_ARCH_X86 && HWY_NATIVE_DOT_BF16

using Weights = U16;

HWY_INLINE F32 multiply_add(F32 operands, Weights weights, F32 sum) {
  constexpr hn::ScalableTag<hwy::bfloat16_t> kBf16;
  F32 unused = hn::Zero(kF32);
  return hn::ReorderWidenMulAccumulate(kF32, hn::BitCast(kBf16, weights), hn::BitCast(kBf16, operands), sum, unused);
}

// The instruction ignores the index bits above the table's size.
template <class T, size_t Size>
HWY_INLINE hn::Vec512<T> look_up(const std::array<T, Size>& table, hn::Vec512<T> indices) {
  constexpr hn::Full512<T> kTag;
  return hn::TwoTablesLookupLanes(hn::LoadU(kTag, table.data()), hn::LoadU(kTag, table.data() + Size / 2),
                                  hn::Indices512<T>{indices.raw});
}

// Each byte in both halves of its 32 bits.
HWY_INLINE U16 widen_to_pairs(const uint8_t* bytes) {
  const U32 words = widen_bytes(bytes);
  return hn::BitCast(kU16, hn::Or(words, hn::ShiftLeft<16>(words)));
}

template <>
struct Decoder<Encoding::kBf16> : Unscaled {
  template <class Use>
  static HWY_INLINE void decode(int, const uint8_t* codes, int, const Use& use) {
    use(0, hn::BitCast(kU16, load_words(codes)));
  }
};

template <int Shift>
alignas(64) constexpr auto kE4m3Bytes = [] {
  std::array<uint8_t, 128> table{};
  for (int code = 0; code < 128; ++code) table[code] = (float_to_bf16(e4m3_to_float(code)) >> Shift) & 0xFF;
  return table;
}();

template <>
struct Decoder<Encoding::kE4m3> : Unscaled {
  template <class Use>
  static HWY_INLINE void decode(int, const uint8_t* codes, int, const Use& use) {
    const auto bytes = hn::Load(kU8, codes);
    const auto low = look_up(kE4m3Bytes<0>, bytes);
    const auto high = hn::OrAnd(look_up(kE4m3Bytes<8>, bytes), bytes, hn::Set(kU8, 0x80));
    use(0, hn::ZipLower(kU16, low, high));
    use(1, hn::ZipUpper(kU16, low, high));
  }
};

// The scale is added to the exponent of all but zeros. Packing has made sure that it stays in range.
template <>
struct Decoder<Encoding::kMxfp8> {
  static constexpr int kParts = 1;

  static HWY_INLINE U16 scale(const uint8_t* bytes) {
    return hn::Sub(hn::ShiftLeft<7>(widen_to_pairs(bytes)), hn::Set(kU16, 127 << 7));
  }

  template <class Use>
  static HWY_INLINE void decode(int, const uint8_t* codes, U16 exponent, const Use& use) {
    Decoder<Encoding::kE4m3>::decode(0, codes, 0, [&](int step, U16 weights) HWY_ATTR {
      use(step, hn::MaskedAddOr(weights, hn::TestBit(weights, hn::Set(kU16, 0x7F80)), weights, exponent));
    });
  }
};

// By the low three bits of a packed scale and an E2M1 magnitude: their product in the top octave of scales, plus what
// subtracting those three bits will take away again.
alignas(64) constexpr auto kNvfp4Products = [] {
  std::array<uint16_t, 64> table{};
  for (int index = 0; index < 64; ++index) {
    const int eighths = index / 8;
    const float product = e2m1_to_float(index % 8) * bf16_to_float((kLargestNvfp4Scale - eighths) << 4);
    if (product != 0) table[index] = float_to_bf16(product) + (eighths << 3);
  }
  return table;
}();

// Packing has placed the bits so that one rotation brings both magnitudes of a pair, and both signs, into position.
template <>
struct Decoder<Encoding::kNvfp4> {
  static constexpr int kParts = 4;

  // The octaves where a BF16 has its exponent, and the eighths where they index the table.
  static HWY_INLINE U16 scale(const uint8_t* bytes) {
    const U16 pairs = widen_to_pairs(bytes);
    return hn::ShiftLeft<3>(hn::Add(pairs, hn::And(pairs, hn::Set(kU16, 0xF8))));
  }

  template <class Use>
  static HWY_INLINE void decode(int part, const uint8_t* codes, U16 scale, const Use& use) {
    const U32 words = load_words(codes);
    const U16 bits = hn::BitCast(kU16, part == 0   ? words
                                       : part == 1 ? hn::RotateRight<4>(words)
                                       : part == 2 ? hn::RotateRight<8>(words)
                                                   : hn::RotateRight<12>(words));
    const U16 product = look_up(kNvfp4Products, hn::BitwiseIfThenElse(hn::Set(kU16, 7), bits, scale));
    use(part, hn::OrAnd(hn::SaturatedSub(product, scale), bits, hn::Set(kU16, 0x8000)));
  }
};

#else

using Weights = F32;

HWY_INLINE F32 multiply_add(F32 operands, Weights weights, F32 sum) { return hn::MulAdd(operands, weights, sum); }

template <>
struct Decoder<Encoding::kBf16> : Unscaled {
  template <class Use>
  static HWY_INLINE void decode(int, const uint8_t* codes, int, const Use& use) {
    const U32 words = load_words(codes);
    use(0, hn::BitCast(kF32, hn::ShiftLeft<16>(words)));
    use(1, hn::BitCast(kF32, hn::And(words, hn::Set(kU32, 0xFFFF0000))));
  }
};

// An E4M3 code, moved into a float16's fields, is its value over 256, also when subnormal.
struct E4m3ViaFloat16 {
  static constexpr int kParts = 4;

  template <class Use>
  static HWY_INLINE void decode(int part, const uint8_t* codes, F32 factor, const Use& use) {
    constexpr hn::Rebind<int16_t, decltype(kF32)> kHalves;
    constexpr hn::Rebind<int8_t, decltype(kF32)> kBytes;
    constexpr hn::Rebind<hwy::float16_t, decltype(kF32)> kFloat16;
    const auto bytes = hn::LoadU(kBytes, reinterpret_cast<const int8_t*>(codes) + ptrdiff_t{part} * kLanes);
    const auto fields = hn::AndNot(hn::Set(kHalves, 0x4000), hn::ShiftLeft<7>(hn::PromoteTo(kHalves, bytes)));
    use(part, hn::Mul(hn::PromoteTo(kF32, hn::BitCast(kFloat16, fields)), factor));
  }
};

template <>
struct Decoder<Encoding::kE4m3> : E4m3ViaFloat16 {
  static HWY_INLINE F32 scale(const uint8_t*) { return hn::Set(kF32, 256); }
};

template <>
struct Decoder<Encoding::kMxfp8> : E4m3ViaFloat16 {
  static HWY_INLINE F32 scale(const uint8_t* bytes) {
    return hn::BitCast(kF32, hn::ShiftLeft<23>(hn::Add(widen_bytes(bytes), hn::Set(kU32, 8))));
  }
};

// Twice an E2M1 value is a small integer, which one byte shuffle finds. Converted as the top byte of a word, it is 2^25
// times the value.
template <>
struct Decoder<Encoding::kNvfp4> {
  static constexpr int kParts = 8;

  static HWY_INLINE F32 scale(const uint8_t* bytes) {
    const U32 largest = hn::Set(kU32, kLargestNvfp4Scale - (25 << 3));
    return hn::BitCast(kF32, hn::ShiftLeft<20>(hn::Sub(largest, widen_bytes(bytes))));
  }

  template <class Use>
  static HWY_INLINE void decode(int part, const uint8_t* codes, F32 scale, const Use& use) {
    constexpr hn::ScalableTag<int8_t> kI8;
    const auto table = hn::Dup128VecFromValues(kI8, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
    const U32 words = load_words(codes);
    const auto nibbles = hn::And(hn::BitCast(kI8, part % 2 == 0 ? words : hn::ShiftRight<4>(words)), hn::Set(kI8, 15));
    const auto doubled = hn::TableLookupBytes(table, nibbles);
    // An index with its top bit set gives zero.
    const auto word = [part](uint32_t index) { return (4 * index + part / 2) << 24 | 0x808080; };
    const U32 to_top = hn::Dup128VecFromValues(kU32, word(0), word(1), word(2), word(3));
    const auto top = hn::BitCast(kI32, hn::TableLookupBytesOr0(doubled, hn::BitCast(kI8, to_top)));
    use(part, hn::Mul(hn::ConvertTo(kF32, top), scale));
  }
};

#endif

}  // namespace dunlin::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
