#include "selftest/attention_path_checks.h"

#include <fmt/format.h>

#include <utility>

#include "selftest/attention_checks.h"

namespace dunlin::suite {
namespace {

// Sequences of rising lengths, whose counts of rows alternate.
std::vector<Ending> ragged(int count, int shortest, int even_rows, int odd_rows) {
  std::vector<Ending> endings(count);
  for (int i = 0; i < count; ++i) endings[i] = {shortest + 7 * i, i % 2 == 0 ? even_rows : odd_rows};
  return endings;
}

}  // namespace

Checks attention_path_checks() {
  constexpr AttentionShape kM3Group{16, 1, 128};
  constexpr AttentionShape kWideGroups{40, 2, 64};
  constexpr AttentionShape kOneHead{1, 1, 64};
  Checks checks;
  const auto add = [&](std::string_view name, CacheFormat format, AttentionShape shape, BlockSelection rule,
                       std::vector<Ending> endings) {
    const AttentionCase test{{shape, format, format}, rule, std::move(endings)};
    checks[fmt::format("{}_{}", name, name_of(format))] = std::bind(check_attention, std::placeholders::_1, test);
  };
  for (const CacheFormat format : {CacheFormat::kBf16, CacheFormat::kFp8}) {
    add("dense_prefill_m3", format, kM3Group, {}, {{650, 29}});
    add("dense_verification", format, {8, 2, 128}, {}, {{4226, 4}, {2300, 3}, {900, 2}});
    add("sparse_prefill_m3", format, kM3Group, {11, 0, 1}, {{1440, 39}, {2320, 33}});
  }
  constexpr CacheFormat kFp8 = CacheFormat::kFp8;
  std::vector<Ending> one_long = ragged(40, 1, 1, 1);
  one_long.push_back({20000, 1});
  add("dense_one_long_among_many", kFp8, kOneHead, {}, one_long);
  add("dense_many_runs", kFp8, kOneHead, {}, ragged(68, 3, 3, 1));
  add("dense_wide_groups", kFp8, kWideGroups, {}, {{140, 15}, {700, 1}});
  add("sparse_wide_groups", kFp8, kWideGroups, {2, 0, 1}, {{400, 33}, {700, 1}});
  add("sparse_many_rows", kFp8, {4, 4, 64}, {2, 0, 1}, ragged(41, 100, 1, 1));
  add("sparse_block_read_by_all", kFp8, kOneHead, {3, 1, 1}, {{1000, 150}});
  add("sparse_runs_outgrow_a_sort", kFp8, kOneHead, {2, 0, 1}, {{330, 60}, {320, 40}, {290, 50}});
  add("sparse_many_runs", kFp8, kOneHead, {1, 0, 1}, ragged(34, 200, 32, 32));
  add("sparse_run_outgrows_a_sort", kFp8, kOneHead, {1, 0, 1}, {{4300, 4171}});
  add("sparse_prefill_past_131072", kFp8, kOneHead, {32, 0, 1}, {{131300, 97}});
  return checks;
}

}  // namespace dunlin::suite
