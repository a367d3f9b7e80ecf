#include "selftest/replay_check.h"

#include "selftest/random_weights.h"

namespace dunlin::suite {
namespace {

constexpr AttentionShape kShape{2, 1, 64};
constexpr BlockSelection kRule{2, 0, 1};
constexpr int kHidden = 128;
constexpr int kWidth = 64;
constexpr int kExperts = 4;
constexpr int kActive = 2;
constexpr int kSequences = 3;  // one short of a graph's size
constexpr int kSteps = 3;

BackendPlan replay_plan() {
  BackendPlan plan = plan_for_rows(kSequences + 1, kHidden, (kActive + 1) * kWidth, kActive, kExperts);
  plan.cache = CacheLayout(kShape, {{true}}, CacheFormat::kBf16, CacheFormat::kBf16);
  plan.pages = plan.slots = plan.max_rows;
  plan.top_blocks = kRule.top_blocks;
  return plan;
}

// One sparse, routed layer. Each step has other tokens, so a kernel that reads too early gets other numbers.
std::vector<float> decode(Backend& backend, bool recorded) {
  Random random(10);
  const HeadColumns columns(kShape);
  const auto matrix = [&](WeightFormat format, int rows, int cols) {
    const Weights weights = random_weights(random, format, rows, cols);
    return backend.load_matrix({&weights.view, 1});
  };
  const auto mlp = [&](WeightFormat format) {
    return Mlp{matrix(format, kWidth, kHidden), matrix(format, kWidth, kHidden), matrix(format, kHidden, kWidth)};
  };
  const auto table = backend.load_table(random_weights(random, WeightFormat::kBf16, kSequences * kSteps, kHidden).view);
  const auto to_heads = matrix(WeightFormat::kMxfp8, columns.end, kHidden);
  const auto from_heads = matrix(WeightFormat::kBf16, kHidden, columns.key);
  const auto norm = backend.load_vector(random.normal(kHidden, 0.1, 0.5));
  const auto head_norm = backend.load_vector(random.normal(kShape.head_dim, 0.1, 1));
  const auto rotary = backend.load_vector(std::vector{1.0F, 0.1F});
  const auto gate = backend.load_router_gate(random.normal(size_t{kExperts} * kHidden, 0.1), kExperts);
  const auto bias = backend.load_vector(std::vector<float>(kExperts));
  MlpLayer layer{.always = mlp(WeightFormat::kMxfp8)};
  for (int expert = 0; expert < kExperts; ++expert) layer.routed.push_back(mlp(WeightFormat::kNvfp4));
  layer.directory = backend.list_experts(layer);

  constexpr int kRows = kSequences + 1;
  const auto residual = backend.make_tensor(kRows, kHidden);
  const auto branch = backend.make_tensor(kRows, kHidden);
  const auto heads = backend.make_tensor(kRows, columns.end);
  const auto normed = backend.make_tensor(kRows, kHidden, Precision::kOperand);
  const auto attended = backend.make_tensor(kRows, columns.key, Precision::kOperand);
  const auto blocks = backend.make_indices(kRows, kRule.top_blocks);
  Routing routing{backend.make_indices(kRows, kActive), backend.make_tensor(kRows, kActive)};
  const Vector* heads_norm = head_norm.get();
  const auto pass = [&] {
    backend.embed(*table, *residual);
    backend.add_norm(*residual, nullptr, *norm, 1e-6, *normed);
    backend.linear(*normed, *to_heads, *heads);
    backend.norm_rotate_store(0, {heads_norm, heads_norm, heads_norm, heads_norm, 1e-6, rotary.get()}, *heads);
    backend.select_blocks(0, *heads, kRule, *blocks);
    backend.attend(0, *heads, blocks.get(), *attended);
    backend.linear(*attended, *from_heads, *branch);
    backend.add_norm(*residual, branch.get(), *norm, 1e-6, *normed);
    backend.route(*normed, {gate.get(), bias.get()}, routing);
    backend.experts(*normed, layer, &routing, *branch);
    backend.add_norm(*residual, branch.get(), *norm, 1e-6, *normed);
  };
  if (recorded) backend.record_pass(pass);

  Step step;
  for (int slot = 0; slot < kSequences; ++slot) {
    step.starts.push_back({slot, {slot, slot + kSequences, slot + 2 * kSequences}, kSteps});
    step.grants.push_back({slot, slot});
    step.segments.push_back({slot, 1, 1});
  }
  std::vector<float> all;
  for (int done = 0; done < kSteps; ++done, step.starts.clear(), step.grants.clear()) {
    backend.begin_step(step);
    backend.run_pass(pass);
    std::ranges::copy(backend.read(*residual), std::back_inserter(all));
  }
  return all;
}

}  // namespace

double check_replay(const Subject& subject) {
  return inequality(decode(*subject.make(replay_plan()), true), decode(*subject.make(replay_plan()), false));
}

}  // namespace dunlin::suite
