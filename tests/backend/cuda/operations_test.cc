#include <gtest/gtest.h>

#include <ranges>

#include "backend/cuda/subjects.h"
#include "selftest/block_scaled_checks.h"

namespace dunlin::suite {
namespace {

std::vector<std::pair<std::string, std::string>> cases() {
  const auto subjects = cuda_subjects();
  const Checks checks = all_checks();
  std::vector<std::pair<std::string, std::string>> pairs;
  for (const auto& subject : subjects | std::views::keys) {
    for (const auto& check : checks | std::views::keys) pairs.emplace_back(subject, check);
  }
  return pairs;
}

using Operation = testing::TestWithParam<std::pair<std::string, std::string>>;

TEST_P(Operation, MatchesTheReference) {
  const auto& [subject, check] = GetParam();
  EXPECT_LE(all_checks().at(check)(cuda_subjects().at(subject)), 1);
}

INSTANTIATE_TEST_SUITE_P(Cuda, Operation, testing::ValuesIn(cases()),
                         [](const auto& test) { return test.param.first + "_" + test.param.second; });

using BlockScaled = testing::TestWithParam<Checks::value_type>;

TEST_P(BlockScaled, MatchesTheReference) {
  const auto subject = block_scaled_subject();
  if (!subject) GTEST_SKIP() << "needs a Blackwell GPU";
  EXPECT_LE(GetParam().second(*subject), 1);
}

INSTANTIATE_TEST_SUITE_P(Cuda, BlockScaled, testing::ValuesIn(block_scaled_checks()),
                         [](const auto& test) { return test.param.first; });

}  // namespace
}  // namespace dunlin::suite
