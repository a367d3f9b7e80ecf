#pragma once

#include "selftest/suite.h"

namespace dunlin::suite {

// Steps shaped to reach each way in which the GPU back end tiles, splits and gathers attention.
Checks attention_path_checks();

}  // namespace dunlin::suite
