#include <fmt/ranges.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <set>

#include "backend/cuda/emulated_subjects.h"
#include "selftest/runner.h"

// The suite can fail. Each barrier and each wait of the real kernels is dropped, and each product is given misplaced
// fragment words, one line of source at a time.
namespace dunlin::suite {
namespace {

using cuda::Site;
using cuda::emulator::Machine;
using cuda::emulator::Mistake;

constexpr std::string_view kSlowChecks = "_at_,_past_,outgrow,long_row,around_2048";
constexpr int kTries = 6;
constexpr rlim_t kSecondsOfAHang = 60;  // of the processor

struct Line {
  Mistake mistake;
  unsigned number;
  std::string_view file;

  auto operator<=>(const Line&) const = default;
};

// The checks that reach a line, by the number of calls that they make in all.
using Reach = std::multimap<uint64_t, std::string>;

std::map<Line, Reach> survey(Machine machine, cuda::FastPaths paths) {
  std::map<Line, Reach> lines;
  for (const auto& [name, check] : all_checks()) {
    if (matches(name, kSlowChecks)) continue;
    std::set<std::tuple<Mistake, unsigned, const char*>> seen;
    uint64_t calls = 0;
    machine.makes_mistake = [&](Mistake mistake, const Site& site) {
      seen.emplace(mistake, site.line(), site.file_name());
      ++calls;
      return false;
    };
    EXPECT_LE(check(emulated_subject(machine, paths)), 1) << name;
    std::set<Line> reached;
    for (const auto& [mistake, number, file] : seen) reached.insert({mistake, number, file});
    for (const Line& line : reached) lines[line].emplace(calls, name);
  }
  cuda::emulator::emulate({});
  return lines;
}

// In a process of its own, as a kernel that reads poison may crash or never end.
bool fails(const std::string& check, const Subject& subject) {
  const pid_t child = fork();
  if (child == 0) {
    const rlimit no_core{0, 0};
    const rlimit time{kSecondsOfAHang, kSecondsOfAHang};
    setrlimit(RLIMIT_CORE, &no_core);
    setrlimit(RLIMIT_CPU, &time);
    close(STDERR_FILENO);
    _exit(run_checks({{check, all_checks().at(check)}}, subject, 1).at(0).passed() ? 0 : 1);
  }
  int status = 0;
  EXPECT_EQ(waitpid(child, &status, 0), child);
  return status != 0;
}

bool is_caught(const Line& line, const Reach& reach, Machine machine, cuda::FastPaths paths) {
  machine.makes_mistake = [&](Mistake mistake, const Site& site) {
    return Line{mistake, site.line(), site.file_name()} == line;
  };
  // From the cheapest check to the dearest.
  for (machine.seed = 0; machine.seed < kTries; ++machine.seed) {
    const auto rank = static_cast<ptrdiff_t>(machine.seed * (reach.size() - 1) / (kTries - 1));
    if (fails(std::next(reach.begin(), rank)->second, emulated_subject(machine, paths))) return true;
  }
  return false;
}

void expect_mistakes_to_be_caught(int architecture, cuda::FastPaths paths) {
  const Machine machine{.architecture = architecture};
  const auto lines = survey(machine, paths);
  for (const auto& [name, mistake] : cuda::emulator::mistakes_by_name()) {
    if (mistake == Mistake::kDropWgmmaWait && !paths.wgmma) continue;
    size_t caught = 0;
    std::vector<std::string> missed;
    for (const auto& [line, reach] : lines) {
      if (line.mistake != mistake) continue;
      if (is_caught(line, reach, machine, paths)) {
        ++caught;
      } else {
        missed.push_back(fmt::format("{}:{}", line.file.substr(line.file.rfind('/') + 1), line.number));
      }
    }
    fmt::print("{}: caught at {} lines; missed at [{}]\n", name, caught, fmt::join(missed, ", "));
    EXPECT_GT(caught, 0) << name;
    // Some barriers and waits only pace the warps, or guard against an order that these few tries do not meet.
    const bool may_be_harmless = mistake == Mistake::kDropBarrier || mistake == Mistake::kDropCopyWait;
    EXPECT_LE(missed.size(), may_be_harmless ? caught / 2 : 0) << name;
  }
}

TEST(MistakesAreCaught, OnHopper) { expect_mistakes_to_be_caught(90, {.wgmma = true}); }
TEST(MistakesAreCaught, OnAmpere) { expect_mistakes_to_be_caught(80, {}); }

}  // namespace
}  // namespace dunlin::suite
