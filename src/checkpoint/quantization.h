#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "base/matrix.h"
#include "checkpoint/settings.h"

namespace dunlin {

constexpr std::string_view kSupportedFormats = "Serve a BF16, MXFP8 or NVFP4 checkpoint";

// What a checkpoint's settings say of its number formats. Unsupported schemes are refused by name.
class Quantization {
 public:
  // config.json's quantization_config and hf_quant_config.json's quantization; either may be absent.
  Quantization(const Setting& config, const Setting& modelopt);

  // `module` is the canonical name of a matrix, such as "layers.0.self_attn.q_proj".
  WeightFormat format_of(const std::string& module) const;
  // As format_of, but ignoring the wildcard exclusions, which can match more in one naming scheme than in the other.
  WeightFormat permitted_format(const std::string& module) const;
  bool asks_for_fp8_kv() const { return asks_for_fp8_kv_; }

 private:
  struct Glob {
    std::string literal_start;  // rules out most names cheaply
    std::string pattern;
  };

  void read_formats(const Setting& settings);
  void read_modelopt(const Setting& settings);
  void read_exclusions(const Setting& list);
  bool excluded_by_name(std::string_view module) const;
  bool excluded_by_glob(const std::string& module) const;

  WeightFormat usual_ = WeightFormat::kBf16;
  WeightFormat experts_ = WeightFormat::kBf16;
  std::map<std::string, WeightFormat, std::less<>> listed_;
  std::set<std::string, std::less<>> excluded_names_;
  std::vector<Glob> excluded_globs_;
  bool asks_for_fp8_kv_ = false;
};

}  // namespace dunlin
