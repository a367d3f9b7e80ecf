#pragma once

#include "selftest/suite.h"

namespace dunlin::suite {

// A batch with every kind of setting, over a few steps.
double check_sampling(const Subject& subject, int vocabulary, int steps);
// The same with masks, which change from step to step.
double check_masked_sampling(const Subject& subject, int vocabulary, int steps);

Checks sampling_checks();

}  // namespace dunlin::suite
