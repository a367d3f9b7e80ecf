#pragma once

#include "selftest/random_weights.h"
#include "selftest/suite.h"

namespace dunlin::suite {

struct ExpertsCase {
  int rows;
  int routed;
  bool shared;
  GatedActivation activation;
  int hidden = 288;
  int width = 96;
  std::vector<WeightFormat> formats{kFormats.begin(), kFormats.end()};
};

double check_route(const Subject& subject, int rows, int experts, int width);
double check_experts(const Subject& subject, const ExpertsCase& test);

Checks expert_checks();

}  // namespace dunlin::suite
