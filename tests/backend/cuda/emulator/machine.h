#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "backend/cuda/hardware/threads.cuh"

// The machine that is emulated. Tests choose it here; a loaded module reads these variables:
//   DUNLIN_EMULATED_CHIP             80, 89, 90, 100, 103 or 120; 75 (too old); no-driver, old-driver or no-gpu
//   DUNLIN_EMULATED_MISTAKE          barrier, copy-wait, wgmma-wait or fragment: made wherever it can be
//   DUNLIN_EMULATED_MULTIPROCESSORS, DUNLIN_EMULATED_MEMORY (bytes), DUNLIN_EMULATED_SEED
namespace dunlin::cuda::emulator {

enum class Presence { kUsable, kNoDriver, kOldDriver, kNoGpu };

// Mistakes that the emulator can make on a kernel's or the library's behalf, to show that a test would notice them.
enum class Mistake { kDropBarrier, kDropCopyWait, kDropWgmmaWait, kSwapFragmentWords, kMisreadScales, kRefuseProduct };

struct Machine {
  int architecture = 90;
  int multiprocessors = 4;
  uint64_t memory_bytes = uint64_t{16} << 30;
  uint64_t seed = 0;  // of the order of blocks and warps
  Presence presence = Presence::kUsable;
  std::function<bool(Mistake, const Site&)> makes_mistake;

  Chip chip() const;
};

Machine machine_from_environment();
const std::map<std::string, Mistake>& mistakes_by_name();
// Call it while no stream has work.
void emulate(const Machine& chosen);
const Machine& machine();

inline bool makes(Mistake mistake, const Site& site) {
  const auto& choose = machine().makes_mistake;
  return choose && choose(mistake, site);
}

// "attend.cu:120"
std::string describe(const Site& site);

}  // namespace dunlin::cuda::emulator
