#pragma once

#include <gtest/gtest.h>

#include "backend/cuda/probes/probes.h"

namespace dunlin::cuda::probes {

class ProbeTest : public testing::Test {
  void SetUp() override {
    if (const std::string reason = why_not_runnable(); !reason.empty()) GTEST_SKIP() << reason;
  }
};

}  // namespace dunlin::cuda::probes
