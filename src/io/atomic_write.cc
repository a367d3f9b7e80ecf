#include "io/atomic_write.h"

#include <cerrno>
#include <fstream>
#include <random>

#include "base/error.h"

namespace dunlin {

void write_file_atomically(const std::filesystem::path& path, std::string_view content) {
  namespace fs = std::filesystem;
  const fs::path temporary = fmt::format("{}.{:08x}.tmp", path.string(), std::random_device()());
  std::error_code error;
  if (path.has_parent_path()) fs::create_directories(path.parent_path(), error);
  if (!error) {
    std::ofstream file(temporary, std::ios::binary);
    file << content;
    file.close();
    if (!file) error.assign(errno, std::generic_category());
  }
  if (!error) fs::rename(temporary, path, error);
  if (!error) return;
  const std::string cause = error.message();
  fs::remove(temporary, error);
  fail("cannot write {}: {}", path.string(), cause);
}

}  // namespace dunlin
