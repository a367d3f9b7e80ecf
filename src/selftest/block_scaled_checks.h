#pragma once

#include "backend/gpu.h"
#include "selftest/suite.h"

// Checks of products whose activations are quantised to the weights' format. Where that format holds the activations
// exactly, the bounds are those of float32; elsewhere each value may be off by what the format allows.
namespace dunlin::suite {

// These two need a subject on trial: see FastPaths.
Checks block_scaled_checks();
// The exact ones, at a cheap size. Empty for BF16.
Checks quick_block_scaled_checks(WeightFormat format);

constexpr cuda::FastPaths kOnTrial{.block_scaled = true, .block_scaled_on_trial = true};

// The same checks, run on trial whatever subject they are given.
Checks on_trial(const Gpu& gpu, Checks checks);

}  // namespace dunlin::suite
