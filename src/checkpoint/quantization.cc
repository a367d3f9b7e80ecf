#include "checkpoint/quantization.h"

#include <fnmatch.h>

#include <algorithm>

#include "base/log.h"
#include "checkpoint/tensor_names.h"

namespace dunlin {
namespace {

constexpr size_t kMaxGlobs = 4096;

[[noreturn]] void refuse_scheme(const Setting& setting) {
  std::string name = setting.text();
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  const auto mentions = [&](std::string_view part) { return name.find(part) != std::string::npos; };
  std::string_view scheme = "this quantisation";
  if (mentions("mxfp4") || mentions("quark")) {
    scheme = "MXFP4 or other Quark weights";
  } else if (mentions("awq") || mentions("gptq") || mentions("int4") || name == "pack-quantized") {
    scheme = "INT4 weights (AWQ, GPTQ)";
  } else if (name.starts_with("fp8") || name == "float-quantized") {
    scheme = "FP8 weights with tensor, channel or block scales";
  }
  setting.refuse(fmt::format("Dunlin does not support {}. {}", scheme, kSupportedFormats));
}

WeightFormat read_algorithm(const Setting& algorithm, const Setting& group_size) {
  if (algorithm.is("MXFP8")) return WeightFormat::kMxfp8;
  if (!algorithm.is("NVFP4") && !algorithm.is("W4A16_NVFP4")) refuse_scheme(algorithm);
  if (group_size && group_size.integer(1, 1 << 20) != 16) {
    group_size.refuse(fmt::format("NVFP4 has groups of 16. {}", kSupportedFormats));
  }
  return WeightFormat::kNvfp4;
}

bool read_fp8_kv(const Setting& settings) {
  const Setting scheme = settings["kv_cache_scheme"].or_else(settings["kv_cache_quant_algo"]);
  if (!scheme) return false;
  if (scheme.is_object() ? scheme["type"].is("float") && scheme["num_bits"].integer(1, 64) == 8 : scheme.is("FP8")) {
    return true;
  }
  log::warning("{}, which asks for a cache type other than FP8; --kv-cache-dtype decides instead", scheme.describe());
  return false;
}

bool is_expert(std::string_view module) { return module.find(".experts.") != std::string_view::npos; }

// Whether `test` holds for the module, or for the fused matrix that transformers would make it half of. Lists that name
// fused matrices mean the dense and shared ones: routed experts are quantised apart.
template <class Test>
bool by_either_name(const std::string& module, Test test) {
  std::string fused = module;
  const bool is_half =
      replace_first(fused, ".gate_proj", ".gate_up_proj") || replace_first(fused, ".up_proj", ".gate_up_proj");
  return test(module) || (is_half && !is_expert(module) && test(fused));
}

// "a.b.c" gives "a.b", and "a" gives "".
std::string_view parent_of(std::string_view name) {
  const size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

// compressed-tensors marks regular expressions with "re:". Those in use are literal text, ".*" and a closing "$".
std::string regex_as_glob(std::string pattern) {
  if (pattern.starts_with('^')) pattern.erase(0, 1);
  if (!replace_first(pattern, "$", "")) pattern += ".*";
  std::string glob;
  for (size_t at = 0; at < pattern.size(); ++at) {
    if (pattern[at] != '\\' && pattern.compare(at, 2, ".*") != 0) glob += pattern[at];
  }
  return glob;
}

}  // namespace

Quantization::Quantization(const Setting& config, const Setting& modelopt) {
  const Setting own = config["quantization"].or_else(config);
  // ModelOpt may leave the details to its own file.
  const bool complete = own["quant_algo"] || !modelopt;
  if (const Setting settings = complete ? own : modelopt) read_formats(settings);
  asks_for_fp8_kv_ = read_fp8_kv(own) || read_fp8_kv(modelopt);
}

void Quantization::read_formats(const Setting& settings) {
  const Setting method = settings["quant_method"];
  if (method.is("mxfp8")) {
    const Setting block = settings["weight_block_size"];
    const std::vector<Setting> sides = block.items();
    if (block && (sides.size() != 2 || sides[0].number(0, 1e9) != 1 || sides[1].number(0, 1e9) != 32)) {
      block.refuse(fmt::format("MXFP8 has blocks of [1, 32]. {}", kSupportedFormats));
    }
    usual_ = WeightFormat::kMxfp8;
  } else if (method.is("compressed-tensors")) {
    if (!settings["format"].is("nvfp4-pack-quantized")) refuse_scheme(settings["format"]);
    if (!settings["transform_config"].keys().empty()) {
      settings["transform_config"].refuse(fmt::format("Dunlin does not apply transforms. {}", kSupportedFormats));
    }
    usual_ = WeightFormat::kNvfp4;
  } else if (!method || method.text().starts_with("modelopt")) {
    read_modelopt(settings);
  } else {
    refuse_scheme(method);
  }
  const Setting experts = settings["moe_quant_algo"];
  experts_ = experts ? read_algorithm(experts, settings["group_size"]) : usual_;
  for (const char* key : {"ignored_layers", "exclude_modules", "ignore"}) read_exclusions(settings[key]);
}

void Quantization::read_modelopt(const Setting& settings) {
  const Setting algorithm = settings["quant_algo"];
  if (!algorithm.is("MIXED_PRECISION")) {
    if (algorithm) usual_ = read_algorithm(algorithm, settings["group_size"]);
    return;
  }
  const Setting layers = settings["quantized_layers"];
  if (!layers) layers.refuse("MIXED_PRECISION needs it to give each module's format");
  for (const std::string& entry : layers.keys()) {
    if (is_skippable(canonical_name(entry) + '.')) continue;
    const Setting layer = layers[entry];
    const WeightFormat format = read_algorithm(layer["quant_algo"], layer["group_size"]);
    std::string module = canonical_name(entry);
    if (replace_first(module, ".gate_up_proj", ".up_proj")) {
      listed_[module] = format;
      replace_first(module, ".up_proj", ".gate_proj");
    }
    listed_[std::move(module)] = format;
  }
}

void Quantization::read_exclusions(const Setting& list) {
  for (const Setting& item : list.items()) {
    const std::string& entry = item.text();
    if (entry.size() > 1024) item.refuse("it is too long for the name of a module");
    std::string name = canonical_name(entry.starts_with("re:") ? regex_as_glob(entry.substr(3)) : entry);
    if (name.find('*') == std::string::npos) {
      excluded_names_.insert(std::move(name));
    } else {
      excluded_globs_.push_back({name.substr(0, name.find_first_of("*?[")), name});
    }
  }
  if (excluded_globs_.size() > kMaxGlobs) list.refuse(fmt::format("it may have at most {} patterns", kMaxGlobs));
}

// Names may be shortened at either end, but only by whole parts: "gate" does not exclude "gate_proj".
bool Quantization::excluded_by_name(std::string_view module) const {
  for (std::string_view owner = module; !owner.empty(); owner = parent_of(owner)) {
    for (size_t start = 0; start < owner.size(); start = std::min(owner.find('.', start), owner.size()) + 1) {
      if (excluded_names_.contains(owner.substr(start))) return true;
    }
  }
  return false;
}

bool Quantization::excluded_by_glob(const std::string& module) const {
  const std::string wrapped = "model." + module;
  return std::ranges::any_of(excluded_globs_, [&](const Glob& glob) {
    return module.starts_with(glob.literal_start) &&
           fnmatch(glob.pattern.c_str(), (glob.literal_start.empty() ? wrapped : module).c_str(), 0) == 0;
  });
}

WeightFormat Quantization::permitted_format(const std::string& module) const {
  for (std::string_view owner = module; !owner.empty(); owner = parent_of(owner)) {
    if (const auto found = listed_.find(owner); found != listed_.end()) return found->second;
  }
  // These schemes quantise linear layers only, so their lists need not name the embedding.
  if (module == "embed_tokens" || by_either_name(module, [&](const auto& name) { return excluded_by_name(name); })) {
    return WeightFormat::kBf16;
  }
  return is_expert(module) ? experts_ : usual_;
}

WeightFormat Quantization::format_of(const std::string& module) const {
  const bool excluded = by_either_name(module, [&](const auto& name) { return excluded_by_glob(name); });
  return excluded ? WeightFormat::kBf16 : permitted_format(module);
}

}  // namespace dunlin
