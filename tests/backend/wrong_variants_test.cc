// Mistakes that whole-model comparisons cannot tell from rounding. The suite must catch each, even with the bounds of
// a back end that rounds its operands to BF16.
#include <gtest/gtest.h>

#include <numeric>

#include "backend/forwarding_backend.h"
#include "backend/host/buffers.h"

namespace dunlin::suite {
namespace {

struct DenseInsteadOfSparse : ForwardingBackend {
  using ForwardingBackend::ForwardingBackend;
  void attend(int layer, const Tensor& heads, const Indices*, Tensor& out) override {
    inner_->attend(layer, heads, nullptr, out);
  }
};

struct SharedSelection : ForwardingBackend {
  using ForwardingBackend::ForwardingBackend;
  void select_blocks(int layer, const Tensor& heads, const BlockSelection& rule, Indices& blocks) override {
    inner_->select_blocks(layer, heads, rule, blocks);
    std::vector<int> chosen = read(blocks);
    const size_t per_row = size_t{1} * shape_.kv_heads * rule.top_blocks;
    for (size_t i = 0; i < chosen.size(); ++i) chosen[i] = chosen[i / per_row * per_row + i % rule.top_blocks];
    write(blocks, chosen);
  }
};

template <int Initial, int Local>
struct OtherForcedBlocks : ForwardingBackend {
  using ForwardingBackend::ForwardingBackend;
  void select_blocks(int layer, const Tensor& heads, const BlockSelection& rule, Indices& blocks) override {
    inner_->select_blocks(layer, heads, {rule.top_blocks, Initial, Local}, blocks);
  }
};

struct IndexerUnrotated : ForwardingBackend {
  using ForwardingBackend::ForwardingBackend;
  void norm_rotate_store(int layer, const HeadTransform& transform, Tensor& heads) override {
    const std::vector<float> original = read(heads);
    const auto none = load_vector({});
    HeadTransform unrotated = transform;
    unrotated.rotary_frequencies = none.get();
    inner_->norm_rotate_store(layer, unrotated, heads);

    // The other heads are done again, rightly.
    std::vector<float> values = read(heads);
    const HeadColumns columns(shape_);
    for (size_t row = 0; row < values.size(); row += columns.end)
      std::copy_n(&original[row], columns.index_query, &values[row]);
    write(heads, values);
    HeadTransform without_indexer = transform;
    without_indexer.index_query_norm = without_indexer.index_key_norm = nullptr;
    inner_->norm_rotate_store(layer, without_indexer, heads);
  }
};

struct NoClamp : ForwardingBackend {
  using ForwardingBackend::ForwardingBackend;
  void experts(const Tensor& in, const MlpLayer& layer, const Routing* routing, Tensor& out) override {
    const_cast<MlpLayer&>(layer).activation.limit = INFINITY;
    inner_->experts(in, layer, routing, out);
  }
};

struct BiasInTheWeights : ForwardingBackend {
  using ForwardingBackend::ForwardingBackend;
  void route(const Tensor& in, const Router& router, Routing& routing) override {
    inner_->route(in, router, routing);
    const host::Floats& inputs = host::floats(in);
    const host::Floats& weights = host::floats(*routing.weights);
    for (size_t row = 0; row < read(in).size() / inputs.cols; ++row) {
      const std::span own = weights.span(row);
      std::ranges::transform(host::integers(*routing.experts).span(row), own.begin(), [&](size_t expert) {
        const float* gate = &host::parameters(*router.gate)[expert * inputs.cols];
        const float logit = std::inner_product(gate, gate + inputs.cols, inputs.row(row), 0.0F);
        return 1 / (1 + std::exp(-logit)) + host::parameters(*router.bias)[expert];
      });
      const float sum = std::accumulate(own.begin(), own.end(), 0.0F);
      for (float& weight : own) weight *= router.scale / sum;
    }
  }
};

struct NoRouterBias : ForwardingBackend {
  using ForwardingBackend::ForwardingBackend;
  void route(const Tensor& in, const Router& router, Routing& routing) override {
    const auto zeros = load_vector(std::vector<float>(host::parameters(*router.bias).size()));
    inner_->route(in, {router.gate, zeros.get(), router.scale}, routing);
  }
};

template <auto kChange>
struct OtherSampling : ForwardingBackend {
  using ForwardingBackend::ForwardingBackend;
  void begin_step(const Step& step) override {
    Step changed = step;
    for (SlotStart& start : changed.starts) kChange(start.sampling);
    inner_->begin_step(changed);
  }
};

template <auto kChange>
struct OtherMasks : ForwardingBackend {
  using ForwardingBackend::ForwardingBackend;
  void sample(Tensor& logits, std::span<const RowMask> masks) override {
    std::vector changed(masks.begin(), masks.end());
    for (RowMask& mask : changed) kChange(mask);
    inner_->sample(logits, changed);
  }
};

template <class Variant>
double error_of(const std::string& check) {
  return all_checks().at(check)(
      {[](const BackendPlan& plan) { return std::make_unique<Variant>(plan); }, kBf16Roundoff});
}

template <class Variant>
void expect_caught(const std::string& check) {
  EXPECT_LE(error_of<ForwardingBackend>(check), 1);
  EXPECT_GT(error_of<Variant>(check), 1);
}

TEST(WrongVariant, DenseAttentionInsteadOfSparse) { expect_caught<DenseInsteadOfSparse>("sparse_around_2048_fp8"); }
TEST(WrongVariant, SharedSelection) { expect_caught<SharedSelection>("sparse_prefill_bfloat16"); }
TEST(WrongVariant, OwnBlockUnforced) { expect_caught<OtherForcedBlocks<0, 0>>("sparse_prefill_bfloat16"); }
TEST(WrongVariant, BlockZeroForced) { expect_caught<OtherForcedBlocks<1, 1>>("sparse_prefill_bfloat16"); }
TEST(WrongVariant, IndexerUnrotated) { expect_caught<IndexerUnrotated>("store_m3_fp8"); }
TEST(WrongVariant, OtherSampling) {
  const std::string check = "sample_every_setting";
  expect_caught<OtherSampling<[](SamplingParams& params) { params.top_k += std::min(params.top_k, 1); }>>(check);
  expect_caught<OtherSampling<[](SamplingParams& params) { params.top_p = std::pow(params.top_p, 0.9F); }>>(check);
  expect_caught<OtherSampling<[](SamplingParams& params) { params.min_p = 0; }>>(check);
  expect_caught<OtherSampling<[](SamplingParams& params) { params.frequency_penalty = 0; }>>(check);
  expect_caught<OtherSampling<[](SamplingParams& params) { params.logit_bias.clear(); }>>(check);
  expect_caught<OtherSampling<[](SamplingParams& params) { params.min_tokens *= 2; }>>(check);
}
TEST(WrongVariant, OtherMasks) {
  expect_caught<OtherMasks<[](RowMask& mask) { std::ranges::fill(mask.words, ~0U); }>>("sample_masks");
  expect_caught<OtherMasks<[](RowMask& mask) { mask.words.back() = ~0U; }>>("sample_masks");
}
TEST(WrongVariant, NoClamp) { expect_caught<NoClamp>("experts_one_row"); }
TEST(WrongVariant, BiasInTheExpertWeights) { expect_caught<BiasInTheWeights>("route_ragged"); }
TEST(WrongVariant, NoRouterBias) { expect_caught<NoRouterBias>("route_ragged"); }

}  // namespace
}  // namespace dunlin::suite
