#include <fmt/ranges.h>

#include <cmath>
#include <cstring>

#include "base/log.h"
#include "base/numbers.h"
#include "checkpoint/tensor_names.h"
#include "checkpoint/tensor_store.h"
#include "checkpoint/weight_source.h"

namespace dunlin {
namespace {

using Shape = std::vector<int64_t>;

void check_shape(const Tensor& tensor, const Shape& shape) {
  if (tensor.shape == shape) return;
  fail("{} has shape {}, but config.json calls for {}; check that they are of the same model", tensor.describe(),
       tensor.shape, shape);
}

void check_dtype(const Tensor& tensor, std::initializer_list<std::string_view> dtypes) {
  if (std::ranges::count(dtypes, tensor.dtype) > 0) return;
  fail("{} is {}, but must be {}. {}", tensor.describe(), tensor.dtype, fmt::join(dtypes, " or "), kSupportedFormats);
}

void check_floats(const Tensor& tensor) { check_dtype(tensor, {"F32", "BF16", "F16"}); }

float f16_to_float(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7FFF;
  const float value = magnitude >= 0x7C00 ? std::bit_cast<float>(magnitude << 13 | 0x7F800000)
                                          : std::bit_cast<float>(magnitude << 13) * 0x1p112F;
  return (bits & 0x8000) != 0 ? -value : value;
}

std::vector<float> decode_any_floats(const Tensor& tensor) {
  const std::span<const uint8_t> bytes = tensor.bytes;
  std::vector<float> values(bytes.size() / (tensor.dtype == "F32" ? 4 : 2));
  if (tensor.dtype == "F32") {
    std::memcpy(values.data(), bytes.data(), bytes.size());
  } else {
    const auto decode = tensor.dtype == "BF16" ? bf16_to_float : f16_to_float;
    for (size_t i = 0; i < values.size(); ++i) values[i] = decode(bytes[2 * i] | bytes[2 * i + 1] << 8);
  }
  return values;
}

std::vector<float> decode_floats(const Tensor& tensor) {
  std::vector<float> values = decode_any_floats(tensor);
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    fail("{} holds a value that is not finite; download the file again", tensor.describe());
  }
  return values;
}

enum class ScaleUse { kMultiplies, kDivides };

void check_scalar(const Tensor& tensor) {
  check_floats(tensor);
  if (!tensor.shape.empty()) check_shape(tensor, {1});
}

float read_scale(const Tensor& tensor, ScaleUse use) {
  check_scalar(tensor);
  const float scale = decode_floats(tensor).front();
  // A matrix of zeros may have a multiplier of zero.
  if (scale < 0 || (use == ScaleUse::kDivides && !std::isnormal(scale))) {
    fail("{} is {}, but a scale must be positive; quantise the model again", tensor.describe(), scale);
  }
  return scale;
}

// The bytes of one matrix in the mapped files.
struct MappedMatrix {
  MatrixView view;
  std::shared_ptr<const MappedFile> code_file, scale_file;

  void for_each_part(void (MappedFile::*action)(std::span<const uint8_t>) const) const {
    (*code_file.*action)({view.codes, view.row_codes(view.rows)});
    if (scale_file) (*scale_file.*action)({view.scales, view.row_scales(view.rows)});
  }

  LoadedMatrix operator()() const {
    for_each_part(&MappedFile::read_ahead);
    return {view, {view.codes, [matrix = *this](const void*) { matrix.for_each_part(&MappedFile::release); }}};
  }
};

class FileSource : public WeightSource {
 public:
  FileSource(const std::filesystem::path& folder, const ModelConfig& config, const Quantization& quantization)
      : store_(folder), config_(config), quantization_(quantization) {}

  StoredMatrix matrix(const std::string& module, int rows, int cols) override {
    const std::string canonical = canonical_name(module);
    const MappedMatrix found = locate(module, canonical, rows, cols);
    check_format(module, canonical, found);
    return {found.view.format, rows, cols, found};
  }

  std::function<std::vector<float>()> floats(const std::string& name, Shape shape) override {
    const Tensor& tensor = store_.get(name);
    check_floats(tensor);
    check_shape(tensor, shape);
    return [tensor] {
      std::vector<float> values = decode_floats(tensor);
      tensor.file->release(tensor.bytes);
      return values;
    };
  }

  float cache_scale(const std::string& name) override {
    const Tensor* tensor = store_.find(name);
    return tensor != nullptr ? read_scale(*tensor, ScaleUse::kDivides) : 1;
  }

  void finish() {
    // Some tied checkpoints store the head as well.
    if (config_.tied_embeddings) store_.find("lm_head.weight");
    store_.refuse_unused();
    if (conflicts_ > 0) log::warning("{}; reading it as stored ({} such matrices)", first_conflict_, conflicts_);
  }

 private:
  const Tensor* find_codes(const std::string& canonical) {
    const Tensor* plain = store_.find(canonical + ".weight");
    return plain != nullptr ? plain : store_.find(canonical + ".weight_packed");
  }

  // A matrix has tensors of its own, or is some rows of a fused gate and up, or of the stack of a layer's experts.
  MappedMatrix locate(const std::string& module, const std::string& canonical, int rows, int cols) {
    if (const Tensor* codes = find_codes(canonical)) return open(module, *codes, {rows, cols});

    std::string whole = canonical;
    const bool is_up = replace_first(whole, ".up_proj", ".gate_up_proj");
    const int whole_rows = is_up || replace_first(whole, ".gate_proj", ".gate_up_proj") ? 2 * rows : rows;
    const auto part = [&](MappedMatrix matrix, int first_row) {
      matrix.view = matrix.view.slice_rows(first_row + (is_up ? rows : 0), rows);
      return matrix;
    };
    if (const Tensor* codes = find_codes(whole)) return part(open(whole, *codes, {whole_rows, cols}), 0);

    if (const size_t at = whole.find(".experts."); at != std::string::npos) {
      const size_t number = at + std::strlen(".experts.");
      const int expert = std::stoi(whole.substr(number));
      whole.erase(number, whole.rfind('.') + 1 - number);
      if (const Tensor* stack = store_.find(whole)) {
        check_dtype(*stack, {"BF16"});
        return part(open(whole, *stack, {config_.experts, whole_rows, cols}), expert * whole_rows);
      }
    }
    return open(module, store_.get(module + ".weight"), {rows, cols});
  }

  // Any input scale gives valid results, so 1 stands in where calibration left none: zero or infinity, for example, for
  // an expert that it never reached.
  float input_scale(const std::string& module, bool packed) {
    const Tensor* tensor = store_.find(canonical_name(module + (packed ? ".input_global_scale" : ".input_scale")));
    if (tensor == nullptr) return 1;
    check_scalar(*tensor);
    const float stored = decode_any_floats(*tensor).front();
    const float scale = packed ? 1 / stored : stored;
    return std::isnormal(scale) && scale > 0 ? scale : 1;
  }

  // `shape` counts values, not bytes.
  MappedMatrix open(const std::string& module, const Tensor& codes, Shape shape) {
    const auto cols = static_cast<int>(shape.back());
    MappedMatrix matrix{.view = {.rows = static_cast<int>(shape[shape.size() - 2]), .cols = cols}};
    matrix.view.codes = codes.bytes.data();
    matrix.code_file = codes.file;
    const Tensor* scales = nullptr;
    if (codes.dtype == "F8_E4M3") {
      scales = store_.find(canonical_name(module + ".weight_scale"));
      if (scales == nullptr) scales = &store_.get(module + ".weight_scale_inv");
      if (scales->dtype != "F8_E8M0" && scales->dtype != "U8") refuse(*scales, "FP8 with tensor or block scales");
      matrix.view.format = WeightFormat::kMxfp8;
    } else if (codes.dtype == "U8") {
      scales = &store_.get(module + ".weight_scale");
      if (scales->dtype == "F8_E8M0" || scales->dtype == "U8") refuse(*scales, "MXFP4");
      check_dtype(*scales, {"F8_E4M3"});
      matrix.view.format = WeightFormat::kNvfp4;
      const bool packed = codes.name.ends_with("_packed");
      matrix.view.input_scale = input_scale(module, packed);
      matrix.view.global_scale = packed
                                     ? 1 / read_scale(store_.get(module + ".weight_global_scale"), ScaleUse::kDivides)
                                     : read_scale(store_.get(module + ".weight_scale_2"), ScaleUse::kMultiplies);
      shape.back() /= 2;
    } else if (codes.dtype != "BF16") {
      refuse(codes, codes.dtype == "I32" ? "INT4 weights" : "matrices of this type");
    }
    check_shape(codes, shape);
    if (scales != nullptr) {
      shape.back() = static_cast<int64_t>(scale_bytes_per_row(matrix.view.format, cols));
      check_shape(*scales, shape);
      matrix.view.scales = scales->bytes.data();
      matrix.scale_file = scales->file;
    }
    return matrix;
  }

  [[noreturn]] static void refuse(const Tensor& tensor, std::string_view what) {
    fail("{} is {}; Dunlin does not support {}. {}", tensor.describe(), tensor.dtype, what, kSupportedFormats);
  }

  // The tensors say beyond doubt how to read them, and lists of exclusions are loosely written. So a format that the
  // config rules out is refused, and a lesser disagreement is reported.
  void check_format(const std::string& module, const std::string& canonical, const MappedMatrix& found) {
    const WeightFormat stated = quantization_.format_of(canonical);
    const WeightFormat stored = found.view.format;
    if (stored == stated) return;
    const std::string conflict =
        fmt::format("{}: {} is stored as {}, but config.json's quantization_config makes it {}",
                    found.code_file->name(), module, name_of(stored), name_of(stated));
    if (stored != WeightFormat::kBf16 && stored != quantization_.permitted_format(canonical)) {
      fail("{}; restore the checkpoint's own config.json", conflict);
    }
    if (conflicts_++ == 0) first_conflict_ = conflict;
  }

  TensorStore store_;
  const ModelConfig& config_;
  const Quantization& quantization_;
  int conflicts_ = 0;
  std::string first_conflict_;
};

}  // namespace

StoredWeights file_weights(const std::filesystem::path& folder, const ModelConfig& config,
                           const Quantization& quantization) {
  FileSource source(folder, config, quantization);
  StoredWeights weights = gather_weights(config, source);
  source.finish();
  return weights;
}

}  // namespace dunlin
