#include "selftest/attention_checks.h"

#include <fmt/format.h>

#include <array>
#include <utility>

#include "base/numbers.h"

namespace dunlin::suite {
namespace {

// The second layer, so that its offset in a page counts. The scales are powers of two, so integers stay exact.
constexpr int kLayer = 1;
constexpr CachedLayer kScaledLayer{true, 0.5, 0.25};
constexpr int kMaxRows = 256;

BackendPlan cache_plan(const CacheCase& test, int slots, int max_tokens, int top_blocks) {
  const CacheLayout layout(test.shape, {{}, kScaledLayer}, test.format, test.index_format);
  return {.cache = layout,
          .pages = static_cast<int>(test.untouched_bytes / layout.page_bytes()) + 200,
          .slots = slots,
          .max_rows = kMaxRows,
          .max_input_width = HeadColumns(test.shape).key,
          .max_tokens = max_tokens,
          .max_outputs = 1,
          .vocabulary = 1,
          .top_blocks = top_blocks};
}

// Pages are dealt from the end of the pool, and the step's other slots are left alone.
class Sequences {
 public:
  explicit Sequences(const BackendPlan& plan) : next_page_(plan.pages) {}

  int new_page() { return --next_page_; }

  void add(const std::vector<int>& pages, Ending ending) {
    const int slot = static_cast<int>(step_.starts.size());
    step_.starts.push_back({slot, std::vector<TokenId>(ending.length), ending.length, ending.length - ending.rows});
    for (const int page : pages) step_.grants.push_back({slot, page});
    step_.segments.push_back({slot, ending.rows, 0});
  }

  Step take_step() { return std::exchange(step_, {}); }

 private:
  int next_page_;
  Step step_;
};

struct Stored {
  std::vector<float> queries;
  std::vector<float> cached;
  std::vector<float> fp8_scales;  // 0 for a value of another format
};

Stored run_store(const MakeBackend& make, const CacheCase& cache, int pairs, bool norms, int prompt_rows) {
  const AttentionShape& shape = cache.shape;
  const BackendPlan plan = cache_plan(cache, 4, 1048576, 0);
  const auto backend = make(plan);
  Sequences sequences(plan);
  std::vector<std::pair<int, int>> places;
  for (const Ending ending : {Ending{3, 3}, {140, prompt_rows}, {131072, 2}, {1048576, 1}}) {
    std::vector<int> pages(divide_up(ending.length, kPageTokens));
    for (size_t i = std::max<size_t>(pages.size(), 2) - 2; i < pages.size(); ++i) pages[i] = sequences.new_page();
    sequences.add(pages, ending);
    for (int position = ending.length - ending.rows; position < ending.length; ++position) {
      places.emplace_back(pages[position / kPageTokens], position % kPageTokens);
    }
  }
  Random random(7);
  const HeadColumns columns(shape);
  std::vector<float> values = random.normal(places.size() * columns.end);
  values[columns.value] = 1000;  // saturates in FP8
  const auto heads = tensor_of(*backend, values, columns.end);
  std::array<std::unique_ptr<Vector>, 4> weights;
  for (auto& weight : weights) weight = backend->load_vector(random.normal(shape.head_dim, 0.25, 1.4));
  std::vector<float> frequencies(pairs);
  for (int i = 0; i < pairs; ++i) frequencies[i] = std::pow(5e6F, -static_cast<float>(i) / static_cast<float>(pairs));
  const auto rotary = backend->load_vector(frequencies);
  HeadTransform transform{weights[0].get(), weights[1].get(), weights[2].get(), weights[3].get(), 1e-6, rotary.get()};
  if (!norms) transform = {.rotary_frequencies = rotary.get()};
  backend->begin_step(sequences.take_step());
  backend->norm_rotate_store(kLayer, transform, *heads);

  Stored stored;
  values = backend->read(*heads);
  for (size_t i = 0; i < values.size(); ++i) {
    const int column = static_cast<int>(i % columns.end);
    if (column < columns.key || (column >= columns.index_query && column < columns.index_key))
      stored.queries.push_back(values[i]);
  }
  for (const auto& [page, token] : places) {
    const auto read = [&](CachePart part, int head, float scale) {
      std::ranges::copy(backend->read_cache(page, kLayer, part, head, token), std::back_inserter(stored.cached));
      stored.fp8_scales.resize(stored.cached.size(), plan.cache.format(part) == CacheFormat::kFp8 ? scale : 0);
    };
    for (int head = 0; head < shape.kv_heads; ++head) {
      read(CachePart::kKey, head, kScaledLayer.key_scale);
      read(CachePart::kValue, head, kScaledLayer.value_scale);
    }
    if (norms) read(CachePart::kIndexKey, 0, 1);
  }
  return stored;
}

struct Attended {
  std::vector<int> blocks;
  std::vector<float> out;
};

constexpr int kLargestKey = 4;
constexpr float kLargestValue = 1;

// Integers that every cache format holds exactly.
std::vector<float> random_heads(Random& random, const AttentionShape& shape, size_t rows, int index_key_limit) {
  const HeadColumns columns(shape);
  std::vector<float> heads(rows * columns.end);
  for (float* row = heads.data(); row != heads.data() + heads.size(); row += columns.end) {
    const auto fill = [&](int first, int end, int limit, float unit) {
      std::ranges::copy(random.integers(end - first, limit, unit), row + first);
    };
    fill(columns.key, columns.value, kLargestKey, 1);
    fill(columns.value, columns.index_query, 8, kLargestValue / 8);
    fill(columns.index_query, columns.index_key, 1, 1);
    fill(columns.index_key, columns.end, index_key_limit, 1);
    // A few large channels make attention sharp without a loose bound. Every third head has none: it averages.
    for (int head = 0; head < shape.query_heads; ++head) {
      for (int i = 0; head % 3 != 1 && i < 3; ++i) {
        row[head * shape.head_dim + random.between(0, shape.head_dim - 1)] = random.normal(1, 8)[0];
      }
    }
  }
  return heads;
}

// Fills a few pages, and builds each sequence from them, so that a million tokens cost little. Repeated pages also
// tie exactly. Pages with larger index keys stand once each, spread out to the sequence's end.
Attended run_attention(const MakeBackend& make, const AttentionCase& test, const std::vector<float>& last_heads) {
  constexpr int kCommonPages = 7;
  constexpr int kStrongPages = 3;
  const int longest = std::max(kPageTokens, std::ranges::max(test.endings, {}, &Ending::length).length);
  BackendPlan plan = cache_plan(test.cache, static_cast<int>(test.endings.size()), longest, test.rule.top_blocks);
  const HeadColumns columns(test.cache.shape);
  plan.max_rows = std::max<int>(plan.max_rows, last_heads.size() / columns.end);
  const auto backend = make(plan);
  const auto heads = backend->make_tensor(plan.max_rows, columns.end);
  const IdleTransform idle(*backend, test.cache.shape.head_dim);
  Sequences sequences(plan);
  Random random(8);
  const auto store = [&](const std::vector<float>& values) {
    backend->begin_step(sequences.take_step());
    backend->write(*heads, values);
    backend->norm_rotate_store(kLayer, idle.transform, *heads);
  };
  const auto filled_page = [&](int tokens, int index_key_limit) {
    const int page = sequences.new_page();
    sequences.add({page}, {kPageTokens, kPageTokens});
    store(std::vector<float>(size_t{kPageTokens} * columns.end, NAN));  // an earlier request's remains
    if (tokens == 0) return page;
    sequences.add({page}, {tokens, tokens});
    store(random_heads(random, test.cache.shape, tokens, index_key_limit));
    return page;
  };

  std::vector<int> shared(kCommonPages + kStrongPages);
  for (size_t i = 0; i < shared.size(); ++i) shared[i] = filled_page(kPageTokens, i < kCommonPages ? 2 : 3);
  std::vector<std::vector<int>> tables;
  for (const Ending& ending : test.endings) {
    const int cached = ending.length - ending.rows;
    std::vector<int>& pages = tables.emplace_back(cached / kPageTokens);
    for (int& page : pages) page = shared[random.between(0, kCommonPages - 1)];
    for (size_t i = 0; pages.size() > 8 && i < kStrongPages; ++i)
      pages[pages.size() / (i + 1) - 1] = shared[kCommonPages + i];
    pages.push_back(filled_page(cached % kPageTokens, 2));
    while (std::ssize(pages) * kPageTokens < ending.length) pages.push_back(filled_page(0, 2));
  }
  for (size_t i = 0; i < tables.size(); ++i) sequences.add(tables[i], test.endings[i]);
  store(last_heads);

  const bool sparse = test.rule.top_blocks > 0;
  const auto blocks = backend->make_indices(plan.max_rows, test.cache.shape.kv_heads * test.rule.top_blocks);
  const auto out = backend->make_tensor(plan.max_rows, columns.key, Precision::kOperand);
  if (sparse) backend->select_blocks(kLayer, *heads, test.rule, *blocks);
  backend->attend(kLayer, *heads, sparse ? blocks.get() : nullptr, *out);
  return {backend->read(*blocks), backend->read(*out)};
}

// Against a float32 cache, a stored value may be off by one rounding of its format.
double check_store_rows(const Subject& subject, const CacheCase& cache, int pairs, bool norms, int prompt_rows) {
  const Stored actual = run_store(subject.make, cache, pairs, norms, prompt_rows);
  Stored expected =
      run_store(reference, {cache.shape, CacheFormat::kFloat32, CacheFormat::kFloat32, cache.untouched_bytes}, pairs,
                norms, prompt_rows);
  const std::vector<float>& scales = actual.fp8_scales;
  if (scales.size() != expected.cached.size()) return INFINITY;
  for (size_t i = 0; i < scales.size(); ++i) {
    if (scales[i] != 0) expected.cached[i] = std::min(expected.cached[i], kE4m3Max * scales[i]);
  }
  // A norm's sum and a few products, on a pair of channels whose sizes add up to less than this.
  constexpr double kLargestPair = 16;
  const double arithmetic = (cache.shape.head_dim + 16) * kFloat32Roundoff * kLargestPair;
  const auto cache_bound = [&](size_t i) {
    const double size = std::abs(expected.cached[i]);
    return 2 * arithmetic +
           (scales[i] != 0 ? std::max(size, 0x1p-6 * scales[i]) * kE4m3Roundoff : size * kBf16Roundoff);
  };
  return std::max(worst_error(actual.queries, expected.queries, [&](size_t) { return arithmetic; }),
                  worst_error(actual.cached, expected.cached, cache_bound));
}

// A product this deep is split, and the store adds up its parts. The sums are integers.
double check_store_after_product(const Subject& subject) {
  constexpr int kDepth = 4096;
  constexpr AttentionShape kShape{2, 1, 64};
  const HeadColumns columns(kShape);
  const auto run = [&](const MakeBackend& make) {
    Random random(19);
    BackendPlan plan = cache_plan({kShape, CacheFormat::kBf16, CacheFormat::kBf16, 0}, 1, kPageTokens, 0);
    plan.max_input_width = kDepth;
    const auto backend = make(plan);
    std::vector<uint16_t> weights;
    std::ranges::transform(random.integers(size_t{kDepth} * columns.end, 1), std::back_inserter(weights),
                           float_to_bf16);
    const MatrixView view{WeightFormat::kBf16, columns.end, kDepth, reinterpret_cast<const uint8_t*>(weights.data())};
    const auto matrix = backend->load_matrix({&view, 1});
    const auto in = tensor_of(*backend, random.integers(kDepth, 1), kDepth, Precision::kOperand);
    const auto heads = backend->make_tensor(1, columns.end);
    const IdleTransform idle(*backend, kShape.head_dim);
    backend->begin_step(step_of_rows(1));
    backend->linear(*in, *matrix, *heads);
    backend->norm_rotate_store(kLayer, idle.transform, *heads);
    std::vector<float> stored = backend->read(*heads);
    stored.resize(columns.key);
    for (const CachePart part : {CachePart::kKey, CachePart::kValue, CachePart::kIndexKey}) {
      std::ranges::copy(backend->read_cache(0, kLayer, part, 0, 0), std::back_inserter(stored));
    }
    return stored;
  };
  return inequality(run(subject.make), run(reference));
}

}  // namespace

IdleTransform::IdleTransform(Backend& backend, int head_dim)
    : norm(backend.load_vector(std::vector<float>(head_dim, 0x1p20F))),
      frequencies(backend.load_vector({})),
      transform{nullptr, nullptr, norm.get(), norm.get(), 0x1p40F, frequencies.get()} {}

double check_store(const Subject& subject, const CacheCase& cache, int pairs, bool norms) {
  return check_store_rows(subject, cache, pairs, norms, 21);
}

// Rounding the query moves each score by at most `shift`, and so each weight by a factor of exp(2 * shift); the weights
// are then rounded too, as is the result. A head that averages has exact weights and sums, so a single wrong token
// shows. But where blocks are selected, each one's mean may be rounded as an operand. That of a whole block is a small
// multiple of 2^-10 and stays exact; that of a row's own block counts by its share of the tokens.
double check_attention(const Subject& subject, const AttentionCase& test) {
  std::vector<int> visible;
  std::vector<double> rounded_share;
  for (const Ending& ending : test.endings) {
    const int most = test.rule.top_blocks > 0 ? test.rule.top_blocks * kPageTokens : ending.length;
    visible.resize(visible.size() + ending.rows, std::min(most, ending.length));
    for (int position = ending.length - ending.rows; position < ending.length; ++position) {
      const double own = position % kPageTokens + 1;
      rounded_share.push_back(position < most ? 0 : own / (most - kPageTokens + own));
    }
  }
  Random random(9);
  const std::vector<float> heads = random_heads(random, test.cache.shape, visible.size(), 2);
  const Attended actual = run_attention(subject.make, test, heads);
  const Attended expected = run_attention(reference, test, heads);

  const HeadColumns columns(test.cache.shape);
  const size_t dim = test.cache.shape.head_dim;
  std::vector<double> bounds;
  for (size_t row = 0; row < visible.size(); ++row) {
    for (size_t head = 0; std::cmp_less(head, test.cache.shape.query_heads); ++head) {
      double size = 0;
      for (size_t i = 0; i < dim; ++i) size += std::abs(heads[row * columns.end + head * dim + i]);
      const double shift = (subject.operand_roundoff + 16 * kFloat32Roundoff) * size * kLargestKey / std::sqrt(dim);
      const double weights = size == 0 ? 0 : std::expm1(2 * shift) + subject.operand_roundoff;
      const double means = subject.operand_roundoff * (size == 0 ? rounded_share[row] : 1);
      bounds.push_back((weights + means + (2 * visible[row] + 16) * kFloat32Roundoff) * kLargestValue);
    }
  }
  const auto bound = [&](size_t i) {
    return bounds[i / dim] + subject.operand_roundoff * (std::abs(expected.out[i]) + bounds[i / dim]);
  };
  return std::max(test.rule.top_blocks > 0 ? inequality(actual.blocks, expected.blocks) : 0,
                  worst_error(actual.out, expected.out, bound));
}

Checks attention_checks() {
  using std::placeholders::_1;
  constexpr AttentionShape kM3{32, 2, 128};  // M3's groups of 16
  constexpr AttentionShape kLlama{9, 3, 64};
  constexpr AttentionShape kNarrow{4, 2, 64};
  constexpr BlockSelection kM3Rule{16, 0, 1};
  Checks checks;
  for (const CacheFormat format : {CacheFormat::kBf16, CacheFormat::kFp8}) {
    const auto named = [&](std::string_view name) { return fmt::format("{}_{}", name, name_of(format)); };
    checks[named("store_m3")] = std::bind(check_store, _1, CacheCase{kM3, format, format}, 32, true);
    checks[named("store_llama")] = std::bind(check_store, _1, CacheCase{kLlama, format, format}, 32, false);
    checks[named("store_odd_rotary_width")] = std::bind(check_store, _1, CacheCase{kNarrow, format, format}, 11, true);

    const auto add = [&](std::string_view name, AttentionShape shape, BlockSelection rule,
                         std::vector<Ending> endings) {
      checks[named(name)] =
          std::bind(check_attention, _1, AttentionCase{{shape, format, format}, rule, std::move(endings)});
    };
    add("dense_batch", kLlama, {}, {{1, 1}, {128, 1}, {129, 1}, {33, 33}, {300, 70}, {1500, 1}});
    add("dense_one_long_row", kM3, {}, {{4096, 1}});
    add("dense_at_131071", {1, 1, 64}, {}, {{131072, 1}});
    add("sparse_around_2048", kM3, kM3Rule, {{2047, 1}, {2048, 1}, {2049, 1}, {4096, 3}, {5, 5}});
    add("sparse_prefill", kNarrow, {3, 0, 1}, {{420, 100}, {1400, 140}});
    add("sparse_forced_blocks", kNarrow, {5, 1, 2}, {{650, 20}, {3000, 2}});
    add("sparse_all_forced", kNarrow, {2, 1, 1}, {{700, 2}});
    add("sparse_at_131071", kNarrow, kM3Rule, {{131072, 1}});
  }
  checks["store_after_product"] = check_store_after_product;
  checks["store_many_rows_128"] =
      std::bind(check_store_rows, _1, CacheCase{{10, 2, 128}, CacheFormat::kFp8, CacheFormat::kBf16}, 64, true, 133);
  checks["store_many_rows_64"] =
      std::bind(check_store_rows, _1, CacheCase{kLlama, CacheFormat::kBf16, CacheFormat::kFp8}, 11, true, 133);
  checks["sparse_at_1048575"] =
      std::bind(check_attention, _1,
                AttentionCase{{{2, 1, 64}, CacheFormat::kBf16, CacheFormat::kBf16}, kM3Rule, {{1048576, 1}}});
  return checks;
}

}  // namespace dunlin::suite
