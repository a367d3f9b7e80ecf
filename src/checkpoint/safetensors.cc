#include "checkpoint/safetensors.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>

#include "base/error.h"
#include "base/numbers.h"
#include "checkpoint/settings.h"

namespace dunlin {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit
constexpr int64_t kMaxSize = int64_t{1} << 56;

int bits_of(const Setting& dtype) {
  static const std::map<std::string_view, int> kBits{
      {"F4", 4},          {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},  {"U8", 8},          {"I8", 8},
      {"F8_E4M3", 8},     {"F8_E5M2", 8}, {"F8_E8M0", 8}, {"BF16", 16}, {"F8_E4M3FNUZ", 8}, {"F16", 16},
      {"F8_E5M2FNUZ", 8}, {"I16", 16},    {"U16", 16},    {"F32", 32},  {"I32", 32},        {"U32", 32},
      {"F64", 64},        {"I64", 64},    {"U64", 64},    {"C64", 64}};
  const auto found = kBits.find(dtype.text());
  if (found == kBits.end()) dtype.refuse("safetensors has no such type");
  return found->second;
}

std::string_view header_of(const MappedFile& file) {
  const std::string_view all(reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size());
  if (all.starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder", file.name());
  }
  uint64_t length = 0;
  if (all.size() >= sizeof length) std::memcpy(&length, all.data(), sizeof length);
  if (length > kMaxHeaderBytes) fail("{} is not a safetensors file; download it again", file.name());
  if (sizeof length + length > all.size()) fail("{} is truncated within its header; download it again", file.name());
  return all.substr(sizeof length, length);
}

struct Entry {
  Tensor tensor;
  std::pair<int64_t, int64_t> range;
};

Entry read_entry(const std::shared_ptr<const MappedFile>& file, const Setting& header, const std::string& name) {
  const Setting fields = header[name];
  const Setting dtype = fields["dtype"];
  const Setting shape = fields["shape"];
  const Setting offsets = fields["data_offsets"];
  Entry entry{.tensor = {.name = name, .dtype = dtype.text(), .file = file}};

  const std::vector<Setting> ends = offsets.items();
  if (ends.size() != 2) offsets.refuse("it must be a list of two offsets");
  const int64_t begin = ends[0].wide_integer(0, kMaxSize);
  entry.range = {begin, ends[1].wide_integer(begin, kMaxSize)};

  if (!shape) shape.refuse("it must be a list");
  int64_t bits = bits_of(dtype);
  bool overflowed = false;
  for (const Setting& side : shape.items()) {
    entry.tensor.shape.push_back(side.wide_integer(0, kMaxSize));
    overflowed |= __builtin_mul_overflow(bits, entry.tensor.shape.back(), &bits);
  }
  if (overflowed || bits != 8 * (entry.range.second - begin)) {
    fail("{} has {} bytes, which does not fit {} {}; download the file again", entry.tensor.describe(),
         entry.range.second - begin, entry.tensor.dtype, entry.tensor.shape);
  }
  return entry;
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) : name_(path.string()) {
  std::error_code error;
  size_ = std::filesystem::file_size(path, error);
  if (error) fail("cannot read {}: {}", name_, error.message());
  if (size_ == 0) return;
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail("cannot read {}: {}", name_, std::generic_category().message(errno));
  void* mapping = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
  const int cause = errno;
  close(descriptor);
  if (mapping == MAP_FAILED) fail("cannot map {}: {}", name_, std::generic_category().message(cause));
  data_ = static_cast<uint8_t*>(mapping);
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) munmap(data_, size_);
}

void MappedFile::advise(std::span<const uint8_t> part, size_t alignment, int advice) const {
  const auto offset = static_cast<size_t>(part.data() - data_);
  const size_t begin = offset / alignment * alignment;
  madvise(data_ + begin, std::min(round_up(offset + part.size(), alignment), size_) - begin, advice);
}

void MappedFile::read_ahead(std::span<const uint8_t> part) const { advise(part, getpagesize(), MADV_WILLNEED); }

// A page fault also maps the page's neighbours, up to a huge page of them.
void MappedFile::release(std::span<const uint8_t> part) const { advise(part, size_t{2} << 20, MADV_DONTNEED); }

std::string Tensor::describe() const { return fmt::format("{}: tensor {}", file->name(), printable(name)); }

std::vector<Tensor> read_safetensors(const std::filesystem::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  const std::string_view text = header_of(*file);
  const std::span<const uint8_t> data = file->bytes().subspan(sizeof(uint64_t) + text.size());
  const Setting header = Setting::parse(text, "the header of " + file->name());

  std::vector<Entry> entries;
  for (const std::string& name : header.keys()) {
    if (name != "__metadata__") entries.push_back(read_entry(file, header, name));
  }
  std::ranges::sort(entries, {}, &Entry::range);

  int64_t end = 0;
  for (const auto& [tensor, range] : entries) {
    if (range.first != end) {
      fail("{} {} the one before it; download the file again", tensor.describe(),
           range.first < end ? "overlaps" : "leaves a gap after");
    }
    end = range.second;
  }
  if (end != std::ssize(data)) {
    fail("{} is {}: it has {} bytes of tensors, and its header lists {}; download it again", file->name(),
         end > std::ssize(data) ? "truncated" : "too long", data.size(), end);
  }

  std::vector<Tensor> tensors;
  for (auto& [tensor, range] : entries) {
    tensor.bytes = data.subspan(range.first, range.second - range.first);
    tensors.push_back(std::move(tensor));
  }
  return tensors;
}

}  // namespace dunlin
