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
  bool first_is_idle = false;  // otherwise it is the last routed expert that gets no row
};

struct MlpWeights {
  Weights gate, up, down;
};

using MlpBounds = std::function<std::vector<double>(const MlpWeights& mlp, const float* in)>;

std::vector<double> mlp_bounds(const MlpWeights& mlp, const float* in, const GatedActivation& activation,
                               double operand_roundoff);
// Routes each row of `in` at random. The shared expert is the last of `mlps`.
double compare_experts(const MakeBackend& subject, const ExpertsCase& test, const std::vector<MlpWeights>& mlps,
                       const std::vector<float>& in, Random& random, const MlpBounds& bounds_of);

double check_route(const Subject& subject, int rows, int experts, int width);
double check_experts(const Subject& subject, const ExpertsCase& test);

Checks expert_checks();

}  // namespace dunlin::suite
