#pragma once

#include "selftest/suite.h"

namespace dunlin::suite {

// The choice of blocks alone, in steps of every kind.
Checks selection_checks();

}  // namespace dunlin::suite
