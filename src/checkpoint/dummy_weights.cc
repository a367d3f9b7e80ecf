#include <cmath>
#include <numeric>
#include <thread>

#include "base/numbers.h"
#include "checkpoint/tensor_names.h"
#include "checkpoint/weight_source.h"

// Codes are made straight from random bits, eight bytes at a time. Adding random low bits to a floating-point code
// spreads its magnitude over a few octaves, and never reaches a NaN.
namespace dunlin {
namespace {

constexpr uint64_t kEachByte = 0x0101010101010101;
constexpr uint64_t kEachPair = 0x0001000100010001;

// Root mean squares, as multiples of the smallest magnitude.
constexpr float kFourOctavesRms = 7;
constexpr float kOneOctaveRms = 1.47F;
constexpr float kOneOrTwoRms = 1.58F;
constexpr float kE2m1Rms = 2.93F;

struct Pattern {
  uint64_t lowest = 0;
  uint64_t random_mask = 0;
};

// Faulting in and filling a vocabulary's matrix takes one thread seconds, while all the other weights are long loaded.
void fill(std::span<uint64_t> words, Pattern pattern, uint64_t seed) {
  constexpr size_t kLeastShare = size_t{1} << 24;
  constexpr size_t kMostThreads = 16;
  const size_t share = std::max(kLeastShare, divide_up(words.size(), kMostThreads));
  const auto fill_share = [=](size_t first) {
    const size_t end = std::min(first + share, words.size());
    const auto [lowest, mask] = pattern;
    for (size_t i = first; i < end; ++i) words[i] = lowest + (random_bits(seed, i) & mask);
  };
  std::vector<std::jthread> helpers;
  for (size_t first = share; first < words.size(); first += share) helpers.emplace_back(fill_share, first);
  fill_share(0);
}

LoadedMatrix random_matrix(MatrixView view, float rms, uint64_t seed) {
  Pattern codes;
  Pattern scales;
  switch (view.format) {
    case WeightFormat::kBf16:
      codes = {kEachPair * float_to_bf16(rms / kFourOctavesRms), kEachPair * 0x81FF};
      break;
    case WeightFormat::kMxfp8: {
      int exponent = 0;
      const float fraction = std::frexp(rms / (kFourOctavesRms * kOneOrTwoRms), &exponent);
      codes = {kEachByte * float_to_e4m3(16 * fraction), kEachByte * 0x9F};
      scales = {kEachByte * (127 + exponent - 4), kEachByte};
      break;
    }
    case WeightFormat::kNvfp4:
      codes = {0, ~uint64_t{0}};
      scales = {kEachByte * float_to_e4m3(128), kEachByte * 7};
      view.global_scale = rms / (kE2m1Rms * 128 * kOneOctaveRms);
      break;
  }
  const size_t code_words = divide_up(view.rows * code_bytes_per_row(view.format, view.cols), sizeof(uint64_t));
  const size_t scale_words = divide_up(view.rows * scale_bytes_per_row(view.format, view.cols), sizeof(uint64_t));
  const std::shared_ptr<uint64_t[]> words = std::make_unique_for_overwrite<uint64_t[]>(code_words + scale_words);
  fill({words.get(), code_words}, codes, seed);
  fill({words.get() + code_words, scale_words}, scales, ~seed);
  view.codes = reinterpret_cast<const uint8_t*>(words.get());
  if (scale_words > 0) view.scales = reinterpret_cast<const uint8_t*>(words.get() + code_words);
  return {view, words};
}

class DummySource : public WeightSource {
 public:
  DummySource(const ModelConfig& config, const Quantization& quantization, uint64_t seed)
      : config_(config), quantization_(quantization), seed_(seed) {}

  StoredMatrix matrix(const std::string& module, int rows, int cols) override {
    const std::string name = canonical_name(module);
    const MatrixView view{quantization_.format_of(name), rows, cols};
    const bool unit = name == "embed_tokens" && !config_.tied_embeddings;
    const float rms = unit ? 1 : gain(name) / std::sqrt(static_cast<float>(cols));
    return {view.format, rows, cols, [view, rms, seed = seed_of(name)] { return random_matrix(view, rms, seed); }};
  }

  std::function<std::vector<float>()> floats(const std::string& name, std::vector<int64_t> shape) override {
    float mean = 0;
    float reach = 0.002F;  // the routing bias: near the top, sigmoid scores are close together
    if (name.ends_with("norm.weight")) {
      // Longer queries and keys make attention pick out tokens, so that replies depend on their context.
      mean = (name.find("self_attn") == std::string::npos ? 1 : 1.4F) - config_.norm_offset;
      reach = 0.2F;
    } else if (shape.size() == 2) {
      reach = std::sqrt(3 / static_cast<float>(shape.back()));
    }
    const int64_t count = std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
    return [=, seed = seed_of(name)] {
      std::vector<float> values(count);
      for (int64_t i = 0; i < count; ++i) {
        values[i] = mean + reach * (static_cast<float>(random_bits(seed, i) >> 40) * 0x1p-23F - 1);
      }
      return values;
    };
  }

  float cache_scale(const std::string& /*name*/) override { return 1; }

 private:
  // The size of a matrix's outputs, for inputs of size 1. All the layers together add less to the residual stream than
  // the embedding does; otherwise every token would drift the same way, and choose the same experts.
  float gain(std::string_view name) const {
    const float per_layer = 1 / std::sqrt(static_cast<float>(config_.layers.size()));
    if (name.ends_with("o_proj")) return per_layer;
    if (name.ends_with("down_proj")) return 0.15F * per_layer;
    return name.find("self_attn") == std::string_view::npos ? 2 : 1;
  }

  uint64_t seed_of(std::string_view name) const {
    return std::accumulate(name.begin(), name.end(), seed_, random_bits);
  }

  const ModelConfig& config_;
  const Quantization& quantization_;
  uint64_t seed_;
};

}  // namespace

StoredWeights dummy_weights(const ModelConfig& config, const Quantization& quantization, uint64_t seed) {
  DummySource source(config, quantization, seed);
  return gather_weights(config, source);
}

}  // namespace dunlin
