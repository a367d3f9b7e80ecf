#include <gtest/gtest.h>

#include "backend/subjects.h"

namespace dunlin::suite {
namespace {

template <class Map>
std::vector<std::string> names(const Map& map) {
  std::vector<std::string> keys;
  keys.reserve(map.size());
  for (const auto& entry : map) keys.push_back(entry.first);
  return keys;
}

using Operation = testing::TestWithParam<std::tuple<std::string, std::string>>;

TEST_P(Operation, MatchesTheReference) {
  const auto& [target, check] = GetParam();
  EXPECT_LE(all_checks().at(check)(cpu_subjects().at(target)), 1);
}

INSTANTIATE_TEST_SUITE_P(Cpu, Operation,
                         testing::Combine(testing::ValuesIn(names(cpu_subjects())),
                                          testing::ValuesIn(names(all_checks()))),
                         [](const auto& test) { return std::get<0>(test.param) + "_" + std::get<1>(test.param); });

// Both back ends share the angles, and the oracle checkpoints stop at a few thousand tokens.
TEST(Reference, RotatesByTheFloat32AngleAtTheLastPosition) {
  constexpr int kPosition = 1048575;
  BackendPlan plan = plan_for_rows(1, 64);
  plan.max_tokens = kPosition + 1;
  const auto backend = reference(plan);
  std::vector<float> values(HeadColumns({1, 1, 64}).end);
  values[1] = values[4] = 1;
  const auto heads = tensor_of(*backend, values, static_cast<int>(values.size()));
  backend->begin_step({{{0, std::vector<TokenId>(kPosition + 1), kPosition + 1, kPosition}},
                       std::vector<PageGrant>(8192),
                       {{0, 1, 0}}});
  backend->norm_rotate_store(0, {.rotary_frequencies = backend->load_vector(std::vector{1.0F, 0.7F}).get()}, *heads);
  values = backend->read(*heads);
  constexpr double kAngle = 734002.5;  // the float32 nearest to 1048575 * 0.7f
  EXPECT_NEAR(values[1], std::cos(kAngle), 1e-6);
  EXPECT_NEAR(values[3], std::sin(kAngle), 1e-6);
  EXPECT_EQ(values[4], 1);
}

}  // namespace
}  // namespace dunlin::suite
