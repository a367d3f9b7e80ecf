#include <gtest/gtest.h>

#include "backend/cuda/emulator/machine.h"
#include "backend/cuda/module.h"
#include "selftest/suite.h"

namespace dunlin::cuda {
namespace {

struct Variant {
  int architecture;
  FastPaths paths;
};

const std::map<std::string, Variant> kVariants{
    {"sm80", {80}}, {"sm90", {90}}, {"sm90wgmma", {90, {.wgmma = true}}}, {"sm120", {120}}};

template <class Map>
std::vector<std::string> names(const Map& map) {
  std::vector<std::string> keys;
  keys.reserve(map.size());
  for (const auto& entry : map) keys.push_back(entry.first);
  return keys;
}

using Operation = testing::TestWithParam<std::tuple<std::string, std::string>>;

TEST_P(Operation, MatchesTheReference) {
  const auto& [name, check] = GetParam();
  const Variant variant = kVariants.at(name);
  emulator::Machine machine = emulator::machine_from_environment();
  machine.architecture = variant.architecture;
  machine.seed += variant.architecture;
  emulator::emulate(machine);
  const auto make = [&](const BackendPlan& plan) {
    return dunlin_cuda_module(kModuleVersion)->make_backend(0, plan, {.paths = variant.paths});
  };
  EXPECT_LE(suite::all_checks().at(check)({make, suite::kBf16Roundoff}), 1);
}

INSTANTIATE_TEST_SUITE_P(Emulated, Operation,
                         testing::Combine(testing::ValuesIn(names(kVariants)),
                                          testing::ValuesIn(names(suite::all_checks()))),
                         [](const auto& test) { return std::get<0>(test.param) + "_" + std::get<1>(test.param); });

}  // namespace
}  // namespace dunlin::cuda
