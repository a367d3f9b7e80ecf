#include "selftest/selection_checks.h"

#include <fmt/format.h>

#include <numeric>

#include "base/numbers.h"
#include "selftest/attention_checks.h"

namespace dunlin::suite {
namespace {

struct SelectionCase {
  int heads;
  int head_dim;
  CacheFormat format;
  BlockSelection rule;
  std::vector<Ending> endings;
};

// A sequence is made of a few pages with small keys, over and over, which tie exactly. Among them stand pages with
// larger keys, anywhere: once each, or a few times in a very long sequence.
constexpr int kWeakPages = 2;
constexpr int kMostStrongPages = 18;

std::vector<int> random_pages(Random& random, int count, int strong_pages) {
  const int strong_places = std::max(strong_pages, count / 50);
  std::vector<int> pages(count);
  for (int i = 0; i < count; ++i) {
    pages[i] = i < strong_places ? kWeakPages + i % strong_pages : random.between(0, kWeakPages - 1);
    std::swap(pages[i], pages[random.between(0, i)]);
  }
  return pages;
}

std::vector<int> run_selection(const MakeBackend& make, const SelectionCase& test) {
  const AttentionShape shape{test.heads, test.heads, test.head_dim};
  const HeadColumns columns(shape);
  const int longest = std::ranges::max(test.endings, {}, &Ending::length).length;
  const int rows =
      std::transform_reduce(test.endings.begin(), test.endings.end(), 0, std::plus(), std::mem_fn(&Ending::rows));
  const int strong_pages = std::min(kMostStrongPages, divide_up(longest, kPageTokens));
  const BackendPlan plan{.cache = CacheLayout(shape, {{true}}, CacheFormat::kFp8, test.format),
                         .pages = kWeakPages + strong_pages,
                         .slots = 2 * static_cast<int>(test.endings.size()),  // leaves room for padding
                         .max_rows = std::max(rows, kPageTokens),
                         .max_input_width = columns.key,
                         .max_tokens = longest,
                         .max_outputs = 1,
                         .vocabulary = 1,
                         .top_blocks = test.rule.top_blocks};
  const auto backend = make(plan);
  const auto heads = backend->make_tensor(plan.max_rows, columns.end);
  const auto blocks = backend->make_indices(plan.max_rows, test.heads * test.rule.top_blocks);
  const IdleTransform idle(*backend, test.head_dim);
  Random random(18);
  for (int page = 0; page < plan.pages; ++page) {
    Step step = step_of_rows(kPageTokens);
    step.grants[0].page = page;
    step.segments[0].outputs = 0;
    backend->begin_step(step);
    backend->write(*heads, random.integers(size_t{kPageTokens} * columns.end, page < kWeakPages ? 8 : 15));
    backend->norm_rotate_store(0, idle.transform, *heads);
  }

  // Twice, since the first must leave the scratch fit for the second.
  std::vector<int> chosen;
  for (int repeat = 0; repeat < 2; ++repeat) {
    Step step;
    for (const auto& [length, count] : test.endings) {
      const int slot = static_cast<int>(step.starts.size());
      step.starts.push_back({slot, std::vector<TokenId>(length), length, length - count});
      for (const int page : random_pages(random, divide_up(length, kPageTokens), strong_pages)) {
        step.grants.push_back({slot, page});
      }
      step.segments.push_back({slot, count, 0});
    }
    backend->begin_step(step);
    backend->write(*heads, random.integers(size_t{1} * rows * columns.end, 7));
    backend->select_blocks(0, *heads, test.rule, *blocks);
    std::ranges::copy(backend->read(*blocks), std::back_inserter(chosen));
  }
  return chosen;
}

double check_selection(const Subject& subject, const SelectionCase& test) {
  return inequality(run_selection(subject.make, test), run_selection(reference, test));
}

// Single rows at lengths from 200 tokens up.
std::vector<Ending> decode_batch(int sequences, int spread) {
  std::vector<Ending> endings(sequences);
  for (int i = 0; i < sequences; ++i) endings[i] = {200 + i * 157 % spread, 1};
  return endings;
}

}  // namespace

Checks selection_checks() {
  Checks checks;
  const auto add = [&](const std::string& name, const SelectionCase& test) {
    checks["select_" + name] = [test](const Subject& subject) { return check_selection(subject, test); };
  };
  for (const CacheFormat format : {CacheFormat::kBf16, CacheFormat::kFp8}) {
    for (const auto& [heads, dim] : {std::pair{4, 128}, {3, 64}}) {
      const auto named = [&](std::string_view name) { return fmt::format("{}_{}_{}", name, dim, name_of(format)); };
      add(named("decode"), {heads, dim, format, {4, 0, 1}, {{300, 1}, {9000, 1}, {513, 1}}});
      add(named("prefill"), {heads, dim, format, {3, 0, 1}, {{600, 1}, {1100, 140}, {40, 40}, {700, 20}}});
    }
    // Rows of one run on both sides of a block's end, so that some have no choice to make.
    add(fmt::format("verification_{}", name_of(format)), {4, 128, format, {5, 1, 2}, {{643, 7}, {2000, 5}, {900, 2}}});
    add(fmt::format("prefill_far_{}", name_of(format)), {1, 64, format, {16, 0, 1}, {{8000, 40}}});
  }
  constexpr CacheFormat kBf16 = CacheFormat::kBf16;
  add("decode_batch", {2, 64, kBf16, {2, 0, 1}, decode_batch(37, 900)});
  add("decode_at_400000", {4, 64, kBf16, {16, 0, 1}, {{400000, 1}}});
  add("64_blocks", {1, 64, kBf16, {64, 2, 3}, {{140000, 2}, {8192, 1}}});
  // More rows than a GPU has scores for at once.
  add("prefill_in_turns", {1, 64, kBf16, {2, 0, 1}, {{1024, 560}, {260, 24}, {800, 100}}});
  add("decode_in_turns", {1, 64, kBf16, {2, 0, 1}, decode_batch(580, 70)});
  return checks;
}

}  // namespace dunlin::suite
