#pragma once

#include <string>

#include "checkpoint/hub_cache.h"
#include "checkpoint/hub_settings.h"

namespace dunlin {

// Adds these top-level files to the commit's snapshot, several at a time, resumed and verified. Throws an Error.
void download_hub_files(const HubSettings& settings, const HubCache& cache, const std::string& id,
                        const std::string& commit, const HubListing& files);

}  // namespace dunlin
