#include "selftest/suite.h"

#include "backend/reference/reference_backend.h"
#include "base/numbers.h"
#include "selftest/attention_checks.h"
#include "selftest/attention_path_checks.h"
#include "selftest/expert_checks.h"
#include "selftest/linear_checks.h"
#include "selftest/replay_check.h"
#include "selftest/row_checks.h"
#include "selftest/sampling_checks.h"
#include "selftest/selection_checks.h"

namespace dunlin::suite {

Checks all_checks() {
  Checks checks{{"replay", check_replay}};
  for (const auto group : {row_checks, linear_checks, expert_checks, attention_checks, attention_path_checks,
                           selection_checks, sampling_checks})
    checks.merge(group());
  return checks;
}

std::unique_ptr<Backend> reference(const BackendPlan& plan) { return make_reference_backend(plan, 2); }

std::vector<float> Random::normal(size_t count, float deviation, float mean) {
  std::normal_distribution distribution(mean, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = distribution(engine_);
  return values;
}

std::vector<float> Random::integers(size_t count, int limit, float unit) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(between(-limit, limit)) * unit;
  return values;
}

std::vector<float> rounded_to_bf16(std::vector<float> values) {
  for (float& value : values) value = bf16_to_float(float_to_bf16(value));
  return values;
}

BackendPlan plan_for_rows(int rows, int input_width, int mlp_width, int active_experts, int experts) {
  return {.cache = CacheLayout({1, 1, 64}, {{}}, CacheFormat::kBf16, CacheFormat::kBf16),
          .pages = 1,
          .slots = 1,
          .max_rows = rows,
          .max_input_width = input_width,
          .max_mlp_width = mlp_width,
          .active_experts = active_experts,
          .experts = experts,
          .max_tokens = rows + 1,
          .max_outputs = rows,
          .vocabulary = input_width};
}

Step step_of_rows(int rows) {
  return {{{.tokens = std::vector<TokenId>(rows), .prompt_length = rows}},
          std::vector<PageGrant>(divide_up(rows, kPageTokens)),
          {{0, rows, rows}}};
}

std::unique_ptr<Tensor> tensor_of(Backend& backend, const std::vector<float>& values, int cols, Precision precision) {
  auto tensor = backend.make_tensor(static_cast<int>(values.size()) / cols, cols, precision);
  backend.write(*tensor, values);
  return tensor;
}

}  // namespace dunlin::suite
