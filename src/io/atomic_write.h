#pragma once

#include <filesystem>
#include <string_view>

namespace dunlin {

// Readers see the old file or the whole new one. Makes the folders above it. Throws an Error that names the file.
void write_file_atomically(const std::filesystem::path& path, std::string_view content);

}  // namespace dunlin
