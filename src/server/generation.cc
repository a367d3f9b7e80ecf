#include "server/generation.h"

#include <fmt/format.h>

#include <random>

namespace dunlin {

std::string random_id(std::string_view prefix) {
  thread_local std::mt19937_64 random(uint64_t{std::random_device()()} << 32 | std::random_device()());
  return fmt::format("{}{:016x}{:016x}", prefix, random(), random());
}

}  // namespace dunlin
