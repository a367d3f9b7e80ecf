#include "selftest/start_check.h"

#include <fmt/format.h>

#include <chrono>

#include "base/error.h"
#include "base/log.h"
#include "selftest/attention_checks.h"
#include "selftest/block_scaled_checks.h"
#include "selftest/expert_checks.h"
#include "selftest/linear_checks.h"
#include "selftest/replay_check.h"
#include "selftest/row_checks.h"
#include "selftest/runner.h"
#include "selftest/sampling_checks.h"

namespace dunlin::suite {
namespace {

using std::placeholders::_1;

// One for each tile height of the decode kernels, and one for prefill.
constexpr std::array kRowCounts{1, 13, 30, 60, 140};

void add_product_checks(const KernelUse& use, Checks& checks) {
  const std::vector row_counts(kRowCounts.begin(), kRowCounts.end());
  checks["linear"] = std::bind(check_linear, _1, use.linear_formats, 64, 256, row_counts, true);
  // Long enough for every stage of the pipelines to be used again.
  checks["linear_deep"] =
      std::bind(check_linear, _1, std::vector{use.linear_formats.front()}, 1088, 1088, std::vector{1, 17}, true);
  const int routed = use.plan.experts > 0 ? 3 : 0;
  for (const WeightFormat format : use.mlp_formats) {
    for (const int rows : kRowCounts) {
      checks[fmt::format("experts_{}_{}_rows", name_of(format), rows)] =
          std::bind(check_experts, _1, ExpertsCase{rows, routed, true, use.activation, 128, 64, {format}});
    }
  }
  if (routed == 0) return;
  for (const int rows : {kRowCounts.front(), kRowCounts.back()}) {
    checks[fmt::format("route_{}_rows", rows)] = std::bind(check_route, _1, rows, std::max(use.plan.experts, 4), 128);
  }
}

void add_attention_checks(const KernelUse& use, Checks& checks) {
  const CacheLayout& layout = use.plan.cache;
  const CacheCase cache{layout.shape(), layout.format(CachePart::kKey), layout.format(CachePart::kIndexKey), 0};
  checks["store"] = std::bind(check_store, _1, cache, use.rotary_pairs, use.qk_norm || use.sparse);
  const auto add = [&](const std::string& name, BlockSelection rule, int length, int rows) {
    checks[name + "_decode"] = std::bind(check_attention, _1, AttentionCase{cache, rule, {{length, 1}, {5, 1}}});
    checks[name + "_prefill"] =
        std::bind(check_attention, _1, AttentionCase{cache, rule, {{length, rows}, {length, 2}}});
  };
  add("dense", {}, 650, 12);
  if (use.sparse) add("sparse", {2, 0, 1}, 420, 70);
}

std::string failures_of(const std::vector<Outcome>& outcomes) {
  std::string text;
  for (const Outcome& outcome : outcomes) {
    if (outcome.passed()) continue;
    text += fmt::format(
        "\n  {}: {}", outcome.name,
        outcome.failure.empty() ? fmt::format("{:.3g} times the allowed error", outcome.error) : outcome.failure);
  }
  return text;
}

std::string_view name_of(cuda::FastPaths paths) {
  return paths.wgmma ? "wgmma" : paths.block_scaled ? "block-scaled" : "portable";
}

}  // namespace

Checks quick_checks(const KernelUse& use) {
  Checks checks{{"embed", check_embed_and_keep},
                {"replay", check_replay},
                {"add_norm", std::bind(check_add_norm, _1, use.hidden_size)},
                {"sample", std::bind(check_sampling, _1, 2500, 2)},
                {"sample_masks", std::bind(check_masked_sampling, _1, 2500, 2)}};
  add_product_checks(use, checks);
  add_attention_checks(use, checks);
  return checks;
}

cuda::FastPaths check_gpu(const Gpu& gpu, cuda::FastPaths wanted, const KernelUse& use, int threads) {
  const auto start = std::chrono::steady_clock::now();
  Checks checks = quick_checks(use);
  if (wanted.block_scaled) {
    Checks quantised;
    for (const WeightFormat format : use.linear_formats) quantised.merge(quick_block_scaled_checks(format));
    for (const WeightFormat format : use.mlp_formats) quantised.merge(quick_block_scaled_checks(format));
    wanted.block_scaled = !quantised.empty();
    checks.merge(on_trial(gpu, quantised));
  }
  const std::string failures = failures_of(run_checks(checks, crowded_gpu_subject(gpu, wanted), threads));
  if (failures.empty()) {
    log::info("Start-up check: the {} kernels passed {} checks in {:.2f} s", name_of(wanted), checks.size(),
              std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    return wanted;
  }
  if (!wanted.wgmma && !wanted.block_scaled) {
    fail(
        "{} failed the start-up check, so its replies would be wrong:{}\n`dunlin selftest` runs every check. If "
        "another kernel crashed first, --portable-kernels leaves it out",
        gpu.chip.name, failures);
  }
  log::warning("The {} kernels failed the start-up check, so the slower portable ones will run:{}", name_of(wanted),
               failures);
  return check_gpu(gpu, {}, use, threads);
}

}  // namespace dunlin::suite
