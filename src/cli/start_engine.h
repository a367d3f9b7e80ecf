#pragma once

#include <memory>

#include "checkpoint/config.h"
#include "checkpoint/weights.h"
#include "cli/device.h"
#include "cli/engine_options.h"
#include "engine/request.h"

namespace dunlin {

// Throws the Error that start_engine would, for settings that this machine cannot meet.
void check_engine_fits(const EngineOptions& options, const ChosenDevice& device, const ModelConfig& config,
                       const StoredWeights& weights);

// Chooses the cache types, plans memory, checks a GPU, loads the weights and starts the step loop, logging each choice.
// Settings that cannot work are refused before any weight is read.
std::unique_ptr<Generator> start_engine(const EngineOptions& options, ChosenDevice device, const ModelConfig& config,
                                        const StoredWeights& weights);

}  // namespace dunlin
