#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "backend/gpu.h"
#include "selftest/suite.h"

// Times each operation at MiniMax-M3's widths, on random data that does not stay in a cache.
namespace dunlin::suite {

struct Timing {
  double seconds = 0;
  double bytes = 0;  // that must cross the memory bus
  double flops = 0;  // that the model needs
};

// A device to time. A CPU gets fewer rows, tokens and experts.
class Rig {
 public:
  Rig(const Gpu& gpu, cuda::FastPaths paths, int threads);
  explicit Rig(int threads);

  bool is_gpu() const { return gpu_; }
  int prefill_rows() const { return gpu_ ? 8192 : 256; }
  std::unique_ptr<Backend> make(const BackendPlan& plan) const { return make_(plan); }

  // How many sets of data of this size to take in turn, so that each has left the cache when it comes again.
  int sets_for(double bytes) const;
  // The mean time of operation(set) in the current step, over all sets. A GPU replays them from a graph.
  double seconds(Backend& backend, int sets, const std::function<void(int)>& operation) const;
  // One call, for what a graph cannot hold.
  double seconds_once(Backend& backend, const std::function<void()>& work) const;

 private:
  bool gpu_;
  double cache_bytes_;
  MakeBackend make_;
};

using Timings = std::vector<std::pair<std::string, std::function<Timing()>>>;

// In the order to run them. Neighbours may share data, which is freed with the last that holds it.
Timings all_timings(const Rig& rig);
void add_product_timings(const Rig& rig, Timings& timings);
void add_row_timings(const Rig& rig, Timings& timings);
void add_attention_timings(const Rig& rig, Timings& timings);

namespace m3 {
constexpr int kHidden = 6144;
constexpr int kVocabulary = 200064;
constexpr int kExperts = 128;
constexpr int kActiveExperts = 4;
constexpr int kExpertWidth = 3072;
constexpr int kRotaryPairs = 32;
constexpr AttentionShape kHeads{64, 4, 128};
constexpr BlockSelection kSelection{16, 0, 1};
constexpr GatedActivation kActivation{1.702, 7, 1};
}  // namespace m3

constexpr int kLargestTimedBatch = 64;

// Gives the same object at each call, and makes it at the first.
template <class T, class... Arguments>
std::function<T&()> made_on_demand(const Arguments&... arguments) {
  return [=, object = std::make_shared<std::optional<T>>()]() -> T& {
    return object->has_value() ? **object : object->emplace(arguments...);
  };
}

// For operations that do not touch the cache: up to kLargestTimedBatch rows are a decode step, and more are a prompt.
std::vector<int> timed_row_counts(const Rig& rig);
BackendPlan timed_rows_plan(const Rig& rig, int input_width, int experts = 0);
Step timed_step(int rows);

// Normal values that repeat after a long while, and so cost little to draw.
std::unique_ptr<Tensor> noise(Backend& backend, int rows, int cols, Precision precision, float deviation = 1);

// Appends numbers from `low` up to `end` until the list has `count`, all different.
void draw_distinct(Random& random, int low, int end, int count, std::vector<int>& list);

}  // namespace dunlin::suite
