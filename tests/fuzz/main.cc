// fuzz TARGET RUNS [SEED [FILE...]]: runs a parser on its seeds, on the files, and on RUNS mutants of them all.
// An input that causes a fault is left in a file. Built with -fsanitize-coverage=trace-pc, it breeds from the mutants
// that reach new code.
#include <fmt/format.h>
#include <unistd.h>

#include <cstdint>
#include <fstream>
#include <map>

#include "fuzz/mutator.h"
#include "fuzz/target.h"

namespace {

constexpr size_t kEdges = 1 << 18;
bool reached[kEdges];
size_t edges_reached = 0;
uintptr_t previous_block = 0;

}  // namespace

// The compiler calls it in each basic block.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" [[gnu::no_sanitize("address", "undefined")]] void __sanitizer_cov_trace_pc() {
  const auto block = reinterpret_cast<uintptr_t>(__builtin_return_address(0));
  bool& known = reached[(block ^ previous_block) % kEdges];
  edges_reached += !known;
  known = true;
  previous_block = block >> 1;
}

namespace dunlin::fuzz {
namespace {

constexpr unsigned kHangSeconds = 120;
constexpr size_t kMaxBredBytes = 4096;

void fuzz(const std::string& name, Target target, size_t runs, uint64_t seed) {
  const auto file = std::filesystem::temp_directory_path() / fmt::format("dunlin-fuzz-{}-{}", name, getpid());
  fmt::print(stderr, "Fuzzing {}. If that fails, the input is in {}\n", name, file.string());
  std::ofstream saved(file, std::ios::binary);
  size_t taken = 0;
  const auto run = [&](const std::string& input) {
    saved.seekp(0) << input << std::flush;
    resize_file(file, input.size());
    alarm(kHangSeconds);
    taken += target.run(input, file);
  };

  std::vector<std::string>& corpus = target.seeds;
  for (const std::string& input : corpus) run(input);
  taken = 0;
  Mutator mutator(seed, target.words);
  for (size_t i = 0; i < runs; ++i) {
    const size_t known = edges_reached;
    std::string input = mutator.mutant(corpus);
    run(input);
    if (edges_reached > known && input.size() <= kMaxBredBytes) corpus.push_back(std::move(input));
  }
  remove(file);
  fmt::print(stderr, "No fault in {} mutants, of which {} were taken; {} edges.\n", runs, taken, edges_reached);
}

}  // namespace
}  // namespace dunlin::fuzz

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that is how a fault is reported
  using namespace dunlin::fuzz;
  const std::map<std::string, Target (*)()> targets = {
      {"reply", reply_target}, {"safetensors", safetensors_target}, {"template", template_target}};
  if (argc < 3 || !targets.contains(argv[1])) {
    fmt::print(stderr, "usage: fuzz reply|safetensors|template RUNS [SEED [FILE...]]\n");
    return 2;
  }
  Target target = targets.at(argv[1])();
  for (int i = 4; i < argc; ++i) {
    std::string& input = target.seeds.emplace_back(std::filesystem::file_size(argv[i]), '\0');
    std::ifstream(argv[i], std::ios::binary).read(input.data(), std::ssize(input));
  }
  fuzz(argv[1], std::move(target), std::stoull(argv[2]), argc > 3 ? std::stoull(argv[3]) : 1);
}
