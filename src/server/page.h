#pragma once

#include <optional>
#include <string_view>

#include "server/http.h"

namespace dunlin {

// The file of the chat page at a URL's path, if there is one. The files of page/ are built into the program.
std::optional<HttpResponse> page_file(std::string_view path);

}  // namespace dunlin
