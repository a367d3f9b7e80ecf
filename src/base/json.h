#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/json_fwd.h"

namespace dunlin {

// Parses a file that holds one JSON object, as Json or nlohmann::json. Throws an Error that names the file.
template <class Document = nlohmann::json>
Document read_json_file(const std::filesystem::path& path);

}  // namespace dunlin
