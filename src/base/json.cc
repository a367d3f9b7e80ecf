#include "base/json.h"

#include "base/error.h"
#include "base/files.h"

namespace dunlin {

template <class Document>
Document read_json_file(const std::filesystem::path& path) {
  try {
    Document document = Document::parse(read_text_file(path));
    if (!document.is_object()) fail("{} must hold a JSON object", path.string());
    return document;
  } catch (const nlohmann::json::exception& error) {
    fail("{} is not valid JSON: {}", path.string(), error.what());
  }
}

template Json read_json_file<Json>(const std::filesystem::path&);
template nlohmann::json read_json_file<nlohmann::json>(const std::filesystem::path&);

}  // namespace dunlin
