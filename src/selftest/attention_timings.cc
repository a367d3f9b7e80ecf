#include <fmt/format.h>

#include <array>

#include "base/numbers.h"
#include "selftest/timing.h"

namespace dunlin::suite {
namespace {

using m3::kHeads;

constexpr int kK = 1024;
constexpr int kTopBlocks = m3::kSelection.top_blocks;
constexpr int kSelectedTokens = kTopBlocks * kPageTokens;
constexpr int kQueryCols = kHeads.query_heads * kHeads.head_dim;
constexpr int kIndexQueryCols = kHeads.kv_heads * kHeads.head_dim;

// The last rows of sequences of one length.
struct Batch {
  int sequences;
  int length;
  int rows = 1;

  int all_rows() const { return sequences * rows; }
  std::string name() const {
    const std::string tokens =
        length >= kK * kK ? fmt::format("{}m", length / kK / kK) : fmt::format("{}k", length / kK);
    return rows == 1 ? fmt::format("{}x{}", sequences, tokens) : fmt::format("{}_rows_at_{}", rows, tokens);
  }

  // Over all rows, the sum of body(position).
  double sum(const std::function<int(int)>& body) const {
    double total = 0;
    for (int position = length - rows; position < length; ++position) total += body(position);
    return total * sequences;
  }
};

struct Formats {
  CacheFormat kv, index;

  double kv_bytes() const { return 2.0 * kIndexQueryCols * static_cast<double>(bytes_per_value(kv)); }  // of a token
  double index_bytes() const { return kHeads.head_dim * static_cast<double>(bytes_per_value(index)); }
};

int scanned_tokens(int position) { return position < kSelectedTokens ? 0 : position / kPageTokens * kPageTokens; }
int selected_tokens(int position) {
  return std::min(position + 1, kSelectedTokens - kPageTokens + position % kPageTokens + 1);
}

// The work of an operation, without its time.
Timing store_work(const Batch& batch, const Formats& formats) {
  const double floats = HeadColumns(kHeads).end + kQueryCols + kIndexQueryCols;
  return {.bytes = batch.all_rows() * (4 * floats + formats.kv_bytes() + formats.index_bytes())};
}

Timing scan_work(const Batch& batch, const Formats& formats) {
  return {.bytes = formats.index_bytes() * batch.sequences * scanned_tokens(batch.length - 1),
          .flops = 2 * kIndexQueryCols * batch.sum(scanned_tokens)};
}

Timing attention_work(const Batch& batch, const Formats& formats, bool sparse) {
  const double pairs = batch.sum([&](int position) { return sparse ? selected_tokens(position) : position + 1; });
  const double tokens = std::min(pairs, 1.0 * batch.sequences * batch.length);
  return {.bytes = tokens * formats.kv_bytes() + 6.0 * batch.all_rows() * kQueryCols, .flops = 4 * kQueryCols * pairs};
}

// Of the 15 blocks that a row chooses, how many it has in common with the other rows of its own block.
constexpr int kLowOverlap = 0;
constexpr int kHighOverlap = 13;

std::vector<int> random_lists(Random& random, const Batch& batch, int overlap) {
  std::vector<int> lists;
  std::array<std::vector<int>, kHeads.kv_heads> common;
  for (int row = 0; row < batch.all_rows(); ++row) {
    const int position = batch.length - batch.rows + row % batch.rows;
    const int own = position / kPageTokens;
    for (std::vector<int>& shared : common) {
      if (row % batch.rows == 0 || position % kPageTokens == 0) shared.clear();
      draw_distinct(random, 0, own, std::min(own, overlap), shared);
      std::vector<int> list = shared;
      draw_distinct(random, 0, own, std::min(own, kTopBlocks - 1), list);
      std::ranges::sort(list);
      list.push_back(own);
      list.resize(kTopBlocks, kNoBlock);
      lists.insert(lists.end(), list.begin(), list.end());
    }
  }
  return lists;
}

// Sequences with random heads in pages of their own. Operations take the layers in turn.
class TimedCache {
 public:
  // `largest` bounds the batches to time, of which an operation reads about `bytes`.
  TimedCache(const Rig& rig, Formats formats, Batch largest, double bytes)
      : rig_(rig), formats_(formats), sets_(rig.sets_for(bytes)), pages_(largest.length / kPageTokens) {
    const double pool_bytes = rig.is_gpu() ? 2e9 : 1e8;
    const double layer_bytes = (formats.kv_bytes() + formats.index_bytes()) * largest.sequences * largest.length;
    layers_ = std::clamp(static_cast<int>(pool_bytes / layer_bytes), 1, sets_);
    const int max_rows = std::max(largest.all_rows(), std::min(kK, rig.prefill_rows()));
    backend_ = rig.make({.cache = {kHeads, std::vector<CachedLayer>(layers_, {true}), formats.kv, formats.index},
                         .pages = largest.sequences * pages_,
                         .slots = largest.sequences,
                         .max_rows = max_rows,
                         .max_input_width = kQueryCols,
                         .max_tokens = largest.length,
                         .max_outputs = 1,
                         .vocabulary = 1,
                         .top_blocks = kTopBlocks});
    heads_ = noise(*backend_, max_rows, HeadColumns(kHeads).end, Precision::kFloat32);
    out_ = backend_->make_tensor(max_rows, kQueryCols, Precision::kOperand);
    blocks_ = backend_->make_indices(max_rows, kHeads.kv_heads * kTopBlocks);
    std::vector<float> frequencies(m3::kRotaryPairs);
    for (int i = 0; i < m3::kRotaryPairs; ++i)
      frequencies[i] = std::pow(5e6F, -static_cast<float>(i) / m3::kRotaryPairs);
    frequencies_ = backend_->load_vector(frequencies);
    norm_ = backend_->load_vector(std::vector<float>(kHeads.head_dim, 1));

    backend_->begin_step(starts({largest.sequences, largest.length, largest.length}));
    for (int slot = 0; slot < largest.sequences; ++slot) {
      for (int stored = 0; stored < largest.length; stored += max_rows) {
        backend_->begin_step({.segments = {{slot, std::min(max_rows, largest.length - stored), 0}}});
        for (int layer = 0; layer < layers_; ++layer) store(layer);
      }
    }
  }

  Timing time_store(const Batch& batch) {
    return time(batch, store_work(batch, formats_), [&](int set) { store(set); });
  }

  Timing time_scan(const Batch& batch) {
    return time(batch, scan_work(batch, formats_), [&](int set) { select(set); });
  }

  Timing time_dense(const Batch& batch) {
    return time(batch, attention_work(batch, formats_, false), [&](int set) { attend(set, nullptr); });
  }

  Timing time_sparse(const Batch& batch, int overlap) {
    Random random(17);
    std::vector<std::unique_ptr<Indices>> lists(sets_);
    for (auto& list : lists) {
      list = backend_->make_indices(batch.all_rows(), kHeads.kv_heads * kTopBlocks);
      backend_->write(*list, random_lists(random, batch, overlap));
    }
    return time(batch, attention_work(batch, formats_, true), [&](int set) { attend(set, lists[set].get()); });
  }

  // All that a sparse layer does between its two products.
  Timing time_layer(const Batch& batch) {
    const Timing scan = scan_work(batch, formats_);
    const Timing attention = attention_work(batch, formats_, true);
    const Timing work{0, store_work(batch, formats_).bytes + scan.bytes + attention.bytes,
                      scan.flops + attention.flops};
    return time(batch, work, [&](int set) {
      store(set);
      select(set);
      attend(set, blocks_.get());
    });
  }

 private:
  Step starts(const Batch& batch) const {
    Step step;
    for (int slot = 0; slot < batch.sequences; ++slot) {
      step.starts.push_back({slot, std::vector<TokenId>(batch.length), batch.length, batch.length - batch.rows});
      for (int page = 0; page < pages_; ++page) step.grants.push_back({slot, slot * pages_ + page});
    }
    return step;
  }

  Timing time(const Batch& batch, Timing work, const std::function<void(int)>& operation) {
    Step step = starts(batch);
    for (int slot = 0; slot < batch.sequences; ++slot) step.segments.push_back({slot, batch.rows, 0});
    backend_->begin_step(step);
    work.seconds = rig_.seconds(*backend_, sets_, operation);
    return work;
  }

  void store(int set) {
    const Vector* norm = norm_.get();
    backend_->norm_rotate_store(set % layers_, {norm, norm, norm, norm, 1e-6, frequencies_.get()}, *heads_);
  }
  void select(int set) { backend_->select_blocks(set % layers_, *heads_, m3::kSelection, *blocks_); }
  void attend(int set, const Indices* blocks) { backend_->attend(set % layers_, *heads_, blocks, *out_); }

  Rig rig_;
  Formats formats_;
  int sets_;
  int pages_;  // of a sequence
  int layers_ = 0;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Tensor> heads_, out_;
  std::unique_ptr<Indices> blocks_;
  std::unique_ptr<Vector> frequencies_, norm_;
};

struct Lengths {
  int near, far, farthest;
};

Lengths lengths_for(const Rig& rig) {
  return rig.is_gpu() ? Lengths{8 * kK, 128 * kK, kK * kK} : Lengths{4 * kK, 8 * kK, 16 * kK};
}

// Each has a cache of its own, with as many layers as it needs. Names give the format of what is mostly read.
void add_decode_timings(const Rig& rig, CacheFormat format, Timings& timings) {
  const auto [near, far, farthest] = lengths_for(rig);
  const Formats keys{CacheFormat::kFp8, format};
  const Formats values{format, CacheFormat::kBf16};
  const auto add = [&](std::string_view name, Formats formats, Batch batch, const Timing& work, auto time) {
    timings.emplace_back(fmt::format("{}_{}_{}", name, name_of(format), batch.name()),
                         [=] { return std::invoke(time, TimedCache(rig, formats, batch, work.bytes), batch); });
  };
  for (const Batch batch : {Batch{1, far}, {8, far}, {1, farthest}, {8, farthest}}) {
    add("index_scan", keys, batch, scan_work(batch, keys), &TimedCache::time_scan);
  }
  for (const Batch batch : {Batch{1, kK}, {kLargestTimedBatch, kK}}) {
    add("store", values, batch, store_work(batch, values), &TimedCache::time_store);
  }
  const auto sparse = [](TimedCache&& cache, const Batch& batch) { return cache.time_sparse(batch, kLowOverlap); };
  for (const Batch batch : {Batch{1, far}, {8, far}, {kLargestTimedBatch, near}}) {
    add("sparse_decode", values, batch, attention_work(batch, values, true), sparse);
  }
  const std::vector<Batch> served{{1, kK}, {16, kK}, {kLargestTimedBatch, kK}, {1, far}, {8, far}};
  for (const Batch batch : served) {
    add("dense_decode", values, batch, attention_work(batch, values, false), &TimedCache::time_dense);
  }
  for (const Batch batch : served) {
    add("msa_decode", values, batch, attention_work(batch, values, true), &TimedCache::time_layer);
  }
}

void add_prefill_timings(const Rig& rig, CacheFormat format, Timings& timings) {
  const auto [near, far, farthest] = lengths_for(rig);
  const int rows = rig.prefill_rows();
  const auto cache = made_on_demand<TimedCache>(rig, Formats{format, format}, Batch{1, farthest, rows}, INFINITY);
  const auto add = [&](std::string_view name, int length, auto time, auto... arguments) {
    const Batch batch{1, length, rows};
    timings.emplace_back(fmt::format("{}_{}_{}", name, name_of(format), batch.name()),
                         [=] { return (cache().*time)(batch, arguments...); });
  };
  add("store", near, &TimedCache::time_store);
  for (const int length : {near, far, farthest}) add("index_prefill", length, &TimedCache::time_scan);
  for (const int length : {near, far}) {
    add("sparse_prefill_low_overlap", length, &TimedCache::time_sparse, kLowOverlap);
    add("sparse_prefill_high_overlap", length, &TimedCache::time_sparse, kHighOverlap);
    add("dense_prefill", length, &TimedCache::time_dense);
  }
}

}  // namespace

void add_attention_timings(const Rig& rig, Timings& timings) {
  for (const auto add : {add_decode_timings, add_prefill_timings}) {
    for (const CacheFormat format : {CacheFormat::kBf16, CacheFormat::kFp8}) add(rig, format, timings);
  }
}

}  // namespace dunlin::suite
