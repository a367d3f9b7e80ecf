#pragma once

#include <string>

#include "cli/engine_options.h"

namespace dunlin {

struct SelftestOptions {
  DeviceOptions device;
  bool json = false;
  bool checks_only = false;
  std::string only;
};

// Prints the results, and returns whether every check passed.
bool selftest(const SelftestOptions& options);

}  // namespace dunlin
