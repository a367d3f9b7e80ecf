#pragma once

#include <optional>

#include "selftest/suite.h"

namespace dunlin::suite {

// The back ends that a program's checks run on: emulated_subjects.cc or gpu_subjects.cc.
std::map<std::string, Subject> cuda_subjects();
// For block_scaled_checks(); none if the GPU is no Blackwell.
std::optional<Subject> block_scaled_subject();

}  // namespace dunlin::suite
