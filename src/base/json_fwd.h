#pragma once

#include <nlohmann/json_fwd.hpp>

namespace dunlin {

// Keeps keys in their order, which templates depend on. Look-ups are linear, so very wide objects (a vocabulary, a
// tensor index) use nlohmann::json.
using Json = nlohmann::ordered_json;

}  // namespace dunlin
