#pragma once

#include "selftest/suite.h"

// Each program that has sampler_test.cc says what to run it on.
namespace dunlin::suite {

std::map<std::string, Subject> samplers();
// For one distribution.
int affordable_draws();

}  // namespace dunlin::suite
