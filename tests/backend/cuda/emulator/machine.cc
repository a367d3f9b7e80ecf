#include "backend/cuda/emulator/machine.h"

#include <charconv>
#include <cstdlib>
#include <string_view>

#include "base/error.h"

namespace dunlin::cuda::emulator {
namespace {

constexpr int kKibibyte = 1024;

template <class T>
void read_number(const char* variable, T& number) {
  const char* text = std::getenv(variable);
  if (text == nullptr) return;
  const char* end = text + std::strlen(text);
  const auto [stop, error] = std::from_chars(text, end, number);
  if (error != std::errc() || stop != end) fail("{} cannot be '{}'", variable, text);
}

Machine& chosen_machine() {
  static Machine chosen = machine_from_environment();
  return chosen;
}

}  // namespace

Chip Machine::chip() const {
  // Of a block, and of a multiprocessor.
  static const std::map<int, std::pair<int, int>> kSharedKibibytes{
      {75, {64, 64}},   {80, {163, 164}},  {86, {99, 100}},   {89, {99, 100}},
      {90, {227, 228}}, {100, {227, 228}}, {103, {227, 228}}, {120, {99, 100}}};
  const auto shared = kSharedKibibytes.find(architecture);
  if (shared == kSharedKibibytes.end()) fail("sm_{} cannot be emulated", architecture);
  return {.name = fmt::format("Emulated sm_{}", architecture),
          .architecture = architecture,
          .multiprocessors = multiprocessors,
          .shared_bytes_per_block = shared->second.first * kKibibyte,
          .shared_bytes_per_multiprocessor = shared->second.second * kKibibyte,
          .l2_bytes = 1 << 20,
          .total_bytes = memory_bytes};
}

const std::map<std::string, Mistake>& mistakes_by_name() {
  static const std::map<std::string, Mistake> kMistakes{{"barrier", Mistake::kDropBarrier},
                                                        {"copy-wait", Mistake::kDropCopyWait},
                                                        {"wgmma-wait", Mistake::kDropWgmmaWait},
                                                        {"fragment", Mistake::kSwapFragmentWords}};
  return kMistakes;
}

Machine machine_from_environment() {
  const std::map<std::string_view, Presence> absences{
      {"no-driver", Presence::kNoDriver}, {"old-driver", Presence::kOldDriver}, {"no-gpu", Presence::kNoGpu}};
  Machine read;
  const char* chip = std::getenv("DUNLIN_EMULATED_CHIP");
  if (chip != nullptr && absences.contains(chip)) {
    read.presence = absences.at(chip);
  } else {
    read_number("DUNLIN_EMULATED_CHIP", read.architecture);
  }
  read_number("DUNLIN_EMULATED_MULTIPROCESSORS", read.multiprocessors);
  read_number("DUNLIN_EMULATED_MEMORY", read.memory_bytes);
  read_number("DUNLIN_EMULATED_SEED", read.seed);
  if (const char* name = std::getenv("DUNLIN_EMULATED_MISTAKE")) {
    if (!mistakes_by_name().contains(name)) fail("DUNLIN_EMULATED_MISTAKE cannot be '{}'", name);
    read.makes_mistake = [chosen = mistakes_by_name().at(name)](Mistake mistake, const Site&) {
      return mistake == chosen;
    };
  }
  return read;
}

void emulate(const Machine& chosen) { chosen_machine() = chosen; }

const Machine& machine() { return chosen_machine(); }

std::string describe(const Site& site) {
  const std::string_view path = site.file_name();
  return fmt::format("{}:{}", path.substr(path.rfind('/') + 1), site.line());
}

}  // namespace dunlin::cuda::emulator
