#pragma once

#include "selftest/suite.h"

namespace dunlin::suite {

// A recorded pass must give the bits of the same operations run one by one, step after step.
double check_replay(const Subject& subject);

}  // namespace dunlin::suite
