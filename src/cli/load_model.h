#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cli/engine_options.h"
#include "server/served_model.h"

namespace dunlin {

enum class TextNeeds { kNone, kTokenizer, kChatTemplate };

// Finds or downloads the model and starts its engine. All that is quick to check is checked before any weight is
// fetched or read.
std::unique_ptr<ServedModel> load_model(const EngineOptions& options, std::vector<std::string> names, TextNeeds needs);

}  // namespace dunlin
