#include "selftest/timing.h"

#include <cctype>
#include <chrono>

#include "base/numbers.h"
#include "selftest/runner.h"

namespace dunlin::suite {

Rig::Rig(const Gpu& gpu, cuda::FastPaths paths, int threads)
    : gpu_(true), cache_bytes_(static_cast<double>(gpu.chip.l2_bytes)), make_([=](const BackendPlan& plan) {
        constexpr int kMostLoaders = 8;
        return gpu.module->make_backend(gpu.index, plan,
                                        {.paths = paths, .loading_threads = std::min(threads, kMostLoaders)});
      }) {}

// A CPU's last cache is taken to be 32 MB.
Rig::Rig(int threads) : gpu_(false), cache_bytes_(32e6), make_(cpu_subject(threads).make) {}

int Rig::sets_for(double bytes) const {
  constexpr double kCacheMultiple = 4;
  constexpr double kMostSets = 256;
  return static_cast<int>(std::clamp(std::ceil(kCacheMultiple * cache_bytes_ / bytes), 1.0, kMostSets));
}

double Rig::seconds(Backend& backend, int sets, const std::function<void(int)>& operation) const {
  int count = sets;
  const auto run = [&] {
    for (int index = 0; index < count; ++index) operation(index % sets);
  };
  if (!gpu_) {
    run();
    return seconds_once(backend, run) / count;
  }
  // A graph this long hides the gap between replays.
  constexpr float kGraphMilliseconds = 2;
  constexpr int kReplays = 4;
  auto& device = static_cast<cuda::DeviceBackend&>(backend);
  const float first = device.replayed_milliseconds(run, 1);
  if (first > kReplays * kGraphMilliseconds) return first / 1e3 / count;
  count *= static_cast<int>(std::clamp(kGraphMilliseconds / first, 1.0F, 256.0F));
  return device.replayed_milliseconds(run, kReplays) / 1e3 / count;
}

double Rig::seconds_once(Backend& backend, const std::function<void()>& work) const {
  if (gpu_) return static_cast<cuda::DeviceBackend&>(backend).milliseconds(work) / 1e3;
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

Timings all_timings(const Rig& rig) {
  Timings timings;
  for (const auto add : {add_product_timings, add_row_timings, add_attention_timings}) add(rig, timings);
  for (auto& [name, measure] : timings) {
    for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
    name.insert(0, "time_");
  }
  return timings;
}

std::vector<int> timed_row_counts(const Rig& rig) { return {1, 16, kLargestTimedBatch, rig.prefill_rows()}; }

BackendPlan timed_rows_plan(const Rig& rig, int input_width, int experts) {
  const int active = experts > 0 ? m3::kActiveExperts : 0;
  BackendPlan plan = plan_for_rows(rig.prefill_rows(), input_width, experts > 0 ? (active + 1) * m3::kExpertWidth : 0,
                                   active, experts);
  plan.slots = kLargestTimedBatch;
  plan.max_outputs = kLargestTimedBatch;
  return plan;
}

Step timed_step(int rows) {
  if (rows > kLargestTimedBatch) {
    Step prompt = step_of_rows(rows);
    prompt.segments[0].outputs = 1;
    return prompt;
  }
  Step step;
  for (int slot = 0; slot < rows; ++slot) {
    step.starts.push_back({.slot = slot, .tokens = {0}, .prompt_length = 1});
    step.grants.push_back({slot, 0});
    step.segments.push_back({slot, 1, 1});
  }
  return step;
}

std::unique_ptr<Tensor> noise(Backend& backend, int rows, int cols, Precision precision, float deviation) {
  constexpr size_t kPeriod = 250007;  // a prime, so that no two rows are alike
  static const std::vector<float> kUnitNoise = Random(11).normal(kPeriod);
  std::vector<float> period = kUnitNoise;
  for (float& value : period) value *= deviation;
  const size_t count = size_t{1} * rows * cols;
  std::vector<float> values;
  values.reserve(count);
  while (values.size() < count) {
    values.insert(values.end(), period.data(), period.data() + std::min(kPeriod, count - values.size()));
  }
  return tensor_of(backend, values, cols, precision);
}

void draw_distinct(Random& random, int low, int end, int count, std::vector<int>& list) {
  while (std::ssize(list) < count) {
    const int number = random.between(low, end - 1);
    if (std::ranges::find(list, number) == list.end()) list.push_back(number);
  }
}

}  // namespace dunlin::suite
