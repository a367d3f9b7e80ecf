#include <cmath>
#include <numbers>

#include "checkpoint/read_config.h"

// Everything is rounded to float32 where transformers rounds it: at position one million, the last bit of a frequency
// is worth several hundredths of a radian.
namespace dunlin {
namespace {

int rotated_channels(const Setting& text, const Setting& rope, int head_dim, bool partial) {
  const Setting factor = rope["partial_rotary_factor"].or_alias(text["partial_rotary_factor"]);
  if (!partial) {
    if (factor && factor.number(0, 1) != 1) factor.refuse("this architecture rotates whole heads, so remove it");
    return head_dim;
  }
  const Setting width = text["rotary_dim"];
  const int channels = factor ? static_cast<int>(head_dim * factor.number(0, 1)) : width.integer(2, head_dim);
  if (width && width.integer(2, head_dim) != channels) {
    width.refuse(fmt::format("{} gives {} channels, so correct one of them", factor.path(), channels));
  }
  if (channels == 0 || channels % 2 != 0) factor.or_else(width).refuse("it must give an even number of channels");
  return channels;
}

// Slows the long waves by `factor`, keeps the short ones, and blends those between.
void scale_as_llama3(const Setting& text, const Setting& rope, std::vector<float>& frequencies) {
  const auto factor = static_cast<float>(rope["factor"].number(1, 1e6));
  const double low = rope["low_freq_factor"].number(1e-6, 1e6);
  const double high = rope["high_freq_factor"].number(low + 1e-6, 1e6);
  const double trained =
      rope["original_max_position_embeddings"].or_else(text["max_position_embeddings"]).number(1, 1e9);
  for (float& frequency : frequencies) {
    const float wavelength = 1 / frequency * (2 * std::numbers::pi_v<float>);
    if (wavelength > static_cast<float>(trained / low)) {
      frequency /= factor;
    } else if (wavelength >= static_cast<float>(trained / high)) {
      const float turns = 1 / wavelength * static_cast<float>(trained);
      const float kept = (turns - static_cast<float>(low)) / static_cast<float>(high - low);
      frequency = (1 - kept) * frequency / factor + kept * frequency;
    }
  }
}

}  // namespace

std::vector<float> read_rotary_frequencies(const Setting& text, int head_dim, bool partial) {
  const Setting rope = text["rope_scaling"].or_else(text["rope_parameters"]);
  const Setting theta = rope["rope_theta"].or_else(text["rope_parameters"]["rope_theta"]).or_alias(text["rope_theta"]);
  // The first Llama configs had no such key.
  const auto base = static_cast<float>(theta || partial ? theta.number(1, 1e15) : 1e4);
  const int channels = rotated_channels(text, rope, head_dim, partial);

  std::vector<float> frequencies;
  for (int channel = 0; channel < channels; channel += 2) {
    const float exponent = static_cast<float>(channel) / static_cast<float>(channels);
    frequencies.push_back(1 / static_cast<float>(std::pow(double{base}, double{exponent})));
  }

  const Setting type = rope["rope_type"].or_else(rope["type"]);
  if (type.is("linear")) {
    const auto factor = static_cast<float>(rope["factor"].number(1, 1e6));
    for (float& frequency : frequencies) frequency /= factor;
  } else if (type.is("llama3")) {
    scale_as_llama3(text, rope, frequencies);
  } else if (type ? !type.is("default") : static_cast<bool>(rope["factor"])) {
    type.refuse("only default, linear and llama3 are supported. Remove the scaling to serve the unscaled context");
  }
  return frequencies;
}

}  // namespace dunlin
