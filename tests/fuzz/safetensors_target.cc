// An input is a file. If it has two parts, they are a header, with the right length, and its data.
#include <cstdint>
#include <fstream>
#include <stdexcept>

#include "base/error.h"
#include "checkpoint/safetensors.h"
#include "fuzz/target.h"

namespace dunlin::fuzz {
namespace {

constexpr std::string_view kHeader = R"({"__metadata__":{"format":"pt"},
"a":{"dtype":"BF16","shape":[2,3],"data_offsets":[4,16]},"b":{"dtype":"F32","shape":[],"data_offsets":[0,4]},
"c":{"dtype":"F4","shape":[0,8],"data_offsets":[16,16]}})";

constexpr std::string_view kWords = R"(0 1 2 4 12 16 17 -1 1.0 1e999 4294967296 72057594037927936 9223372036854775807
 18446744073709551615 null true [] {} [0] "" "\ud800" "\u0000" , [ { "U8" "F6_E2M3" "F64" "dtype" "shape" "a")";

std::string file_of(std::string_view header, std::string_view data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length).append(header).append(data);
}

bool read(const std::filesystem::path& path) {
  try {
    for (const Tensor& tensor : read_safetensors(path)) {
      // ASan does not watch the end of a mapping.
      const std::span<const uint8_t> file = tensor.file->bytes();
      const auto start = static_cast<size_t>(tensor.bytes.data() - file.data());
      if (start > file.size() || tensor.bytes.size() > file.size() - start) {
        throw std::logic_error("a tensor lies outside its file");
      }
      // No type is narrower than four bits.
      double values = 1;
      for (const int64_t side : tensor.shape) values *= static_cast<double>(side);
      if (values > 2.0 * tensor.bytes.size()) throw std::logic_error("a tensor's shape exceeds its bytes");
    }
    return true;
  } catch (const Error&) {
    return false;
  }
}

bool run(std::string_view input, const std::filesystem::path& file) {
  if (input.find(kSeparator) == std::string_view::npos) return read(file);
  const auto [header, data] = split_input(input);
  const std::filesystem::path framed = file.string() + ".safetensors";
  std::ofstream(framed, std::ios::binary) << file_of(header, data);
  const bool taken = read(framed);
  remove(framed);
  return taken;
}

}  // namespace

Target safetensors_target() {
  const std::string data(16, '\0');
  return {{file_of(kHeader, data), std::string(kHeader) + kSeparator + data}, split(kWords), run};
}

}  // namespace dunlin::fuzz
