#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "backend/backend.h"

// The operation suite. Each check gives a back end and `reference` the same inputs, and returns the largest error as a
// multiple of its bound, so at most 1 passes. Bounds follow from the formats and the inputs. Where an operation makes
// a choice, the inputs are small integers, whose sums are exact in any order, and the choices must be equal.
namespace dunlin::suite {

// The largest relative error of one rounding.
constexpr double kFloat32Roundoff = 0x1p-24;
constexpr double kBf16Roundoff = 0x1p-8;
constexpr double kE4m3Roundoff = 0x1p-4;

using MakeBackend = std::function<std::unique_ptr<Backend>(const BackendPlan&)>;

struct Subject {
  MakeBackend make;
  double operand_roundoff;  // of activations, in an operand tensor and as they enter a product
};

using Checks = std::map<std::string, std::function<double(const Subject&)>>;

Checks all_checks();

std::unique_ptr<Backend> reference(const BackendPlan& plan);

template <class T>
double worst_error(const std::vector<T>& actual, const std::vector<T>& expected,
                   const std::function<double(size_t)>& bound) {
  if (actual.size() != expected.size() || actual.empty()) return INFINITY;
  double worst = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    if (actual[i] == expected[i]) continue;
    const double error = std::abs(static_cast<double>(actual[i]) - expected[i]) / bound(i);
    worst = std::isnan(error) ? INFINITY : std::max(worst, error);
  }
  return worst;
}

template <class T>
double inequality(const std::vector<T>& actual, const std::vector<T>& expected) {
  return worst_error(actual, expected, [](size_t) { return 0.0; });
}

class Random {
 public:
  explicit Random(unsigned seed) : engine_(seed) {}

  int between(int low, int high) { return low + static_cast<int>(engine_() % (high - low + 1)); }
  std::vector<float> normal(size_t count, float deviation = 1, float mean = 0);
  std::vector<float> integers(size_t count, int limit, float unit = 1);

 private:
  std::mt19937 engine_;
};

std::vector<float> rounded_to_bf16(std::vector<float> values);

// A plan, and a step of one sequence, for operations that do not touch the cache. Every row is an output, and
// `input_width` stands for the vocabulary too.
BackendPlan plan_for_rows(int rows, int input_width, int mlp_width = 0, int active_experts = 0, int experts = 0);
Step step_of_rows(int rows);

std::unique_ptr<Tensor> tensor_of(Backend& backend, const std::vector<float>& values, int cols,
                                  Precision precision = Precision::kFloat32);

}  // namespace dunlin::suite
