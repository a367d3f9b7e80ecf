#pragma once

#include "selftest/suite.h"

namespace dunlin::suite {

// The back ends that a program's checks run on: emulated_subjects.cc or gpu_subjects.cc.
std::map<std::string, Subject> cuda_subjects();

}  // namespace dunlin::suite
