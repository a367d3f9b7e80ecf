#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace dunlin {

// A whole file, mapped read-only.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  const std::string& name() const { return name_; }
  std::span<const uint8_t> bytes() const { return {data_, size_}; }
  void read_ahead(std::span<const uint8_t> part) const;
  // Takes the part out of resident memory. It stays readable.
  void release(std::span<const uint8_t> part) const;

 private:
  void advise(std::span<const uint8_t> part, size_t alignment, int advice) const;

  std::string name_;
  uint8_t* data_ = nullptr;
  size_t size_ = 0;
};

struct Tensor {
  std::string name;
  std::string dtype;
  std::vector<int64_t> shape;
  std::span<const uint8_t> bytes;  // possibly unaligned
  std::shared_ptr<const MappedFile> file;

  // "FILE: tensor NAME", to begin a message.
  std::string describe() const;
};

// Checks that the header is well formed and that its tensors tile the rest of the file.
std::vector<Tensor> read_safetensors(const std::filesystem::path& path);

}  // namespace dunlin
