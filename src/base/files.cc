#include "base/files.h"

#include <cerrno>
#include <fstream>
#include <sstream>
#include <system_error>

#include "base/error.h"

namespace dunlin {

std::string read_text_file(const std::filesystem::path& path) {
  if (std::filesystem::is_directory(path)) fail("cannot read {}: it is a folder", path.string());
  std::ifstream file(path, std::ios::binary);
  if (!file) fail("cannot read {}: {}", path.string(), std::generic_category().message(errno));
  std::ostringstream content;
  content << file.rdbuf();
  std::string text = std::move(content).str();
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

std::filesystem::path beside_program(const std::filesystem::path& name) {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/exe", ignored).replace_filename(name);
}

}  // namespace dunlin
