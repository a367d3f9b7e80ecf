#pragma once

#include <filesystem>
#include <string>

namespace dunlin {

// The whole file, less a UTF-8 byte order mark. Throws an Error that names the file.
std::string read_text_file(const std::filesystem::path& path);

// A path that is relative to the running program's folder.
std::filesystem::path beside_program(const std::filesystem::path& name);

}  // namespace dunlin
