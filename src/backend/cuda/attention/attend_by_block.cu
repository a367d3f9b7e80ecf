// Sparse prefill. A block of threads holds one block of keys and values, and each warp takes the queries that chose it
// in turn, so the cost does not depend on how far neighbouring rows agree. A second kernel merges each query's results.
#include "backend/cuda/attention/attend_launches.h"
#include "backend/cuda/attention/kv_tile.cuh"
#include "backend/cuda/attention/merge_parts.cuh"
#include "backend/cuda/hardware/streaming.cuh"

namespace dunlin::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
static_assert(kJobReaders <= kThreads, "each lane holds one of its warp's readers");

struct BlockArguments {
  AttendCall call;
  GatherScratch scratch;
};

template <class Kv>
struct BlockShared {
  Tile<Kv> keys, values;
  QueryFragments<Kv> queries[kWarps];  // a lane reads only what it copied
};

template <class Kv>
DUNLIN_DEVICE uint4* fragments_of(uint16_t* units, size_t index) {
  return reinterpret_cast<uint4*>(units + index * kUnitHeads * Kv::kDim);
}

struct alignas(16) LaneTotals {
  PartTotals halves[2];
};

DUNLIN_DEVICE LaneTotals& totals_of(const GatherScratch& scratch, size_t result) {
  return reinterpret_cast<LaneTotals*>(scratch.totals + result * kUnitHeads)[fragment_row(0)];
}

// With mma() and a single panel the compiler overlaps more than 128 registers can hold.
template <class Kv, bool kWgmma>
DUNLIN_KERNEL(kThreads, kWgmma || Kv::kDim > 64 ? 2 : 1)
attend_block(const BlockArguments arguments) {
  if (kWgmma && !has_wgmma()) return;
  constexpr int kSteps = Kv::kDim / 16;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const AttendCall& call = arguments.call;
  const GatherScratch& scratch = arguments.scratch;
  const GatherJob job = scratch.jobs[block_index().x];
  if (job.readers == 0) return;

  auto& shared = *shared_memory<BlockShared<Kv>>();
  const int warp = warp_index();
  // A warp without a reader still has to join its warpgroup's products, so it repeats the last and writes nothing.
  const int own_turns = divide_up(job.readers - warp, int{kWarps});
  const int turns = kWgmma ? divide_up(job.readers - warp / 4 * 4, int{kWarps}) : own_turns;
  const BlockReader reader =
      scratch.readers[job.first_reader + std::min(lane_index() * kWarps + warp, job.readers - 1)];
  const int rank_and_token = reader.rank * kPageTokens + reader.last_token;
  const auto copy_query = [&](int turn) {
    if (turn >= turns) return;
    const uint4* source = fragments_of<Kv>(scratch.queries, shuffle(reader.query, turn)) + lane_index();
    DUNLIN_UNROLL
    for (int step = 0; step < kSteps; ++step, source += kWarpSize) {
      copy_async(&shared.queries[warp][step][lane_index()], source);
    }
    commit_copies();
  };
  {
    StagedBlock<Kv, kThreads> keys;
    StagedBlock<Kv, kThreads> values;
    keys.load(call.cache.keys(job.page, job.kv_head), job.tokens);
    values.load(call.cache.values(job.page, job.kv_head), job.tokens);
    copy_query(0);
    keys.store(shared.keys);
    values.store(shared.values);
  }
  fence_async_proxy();
  sync_block();

  DUNLIN_NO_UNROLL
  for (int turn = 0; turn < turns; ++turn) {
    wait_for_copies<0>();
    Sums scores[kScoreTiles];
    score_tile<Kv, kWgmma>(scores, shared.queries[warp], shared.keys);
    copy_query(turn + 1);

    const unsigned place = shuffle(rank_and_token, turn);
    if (const int last = place % kPageTokens; last < kPageTokens - 1) mask_scores(scores, last, last);
    Softmax softmax;
    Fragment weights[kScoreTiles / 2];
    softmax.weigh<Kv>(scores, call.score_scale, weights);

    const bool writes = turn < own_turns;
    const int result = shuffle(reader.query, turn) * call.top_blocks + place / kPageTokens;
    uint4* out = fragments_of<Kv>(scratch.results, result) + lane_index();
    const LaneTotals totals{{softmax.totals(0), softmax.totals(1)}};
    if (writes && fragment_column() == 0) totals_of(scratch, result) = totals;
    constexpr int kChannelsAtOnce = kWgmma ? Kv::kDim : 64;  // mma() needs registers for the values too
    DUNLIN_NO_UNROLL
    for (int panel = 0; panel < Kv::kDim / kChannelsAtOnce; ++panel) {
      Sums sums[kChannelsAtOnce / 8];
      add_tile<Kv, kWgmma, false>(sums, weights, shared.values, panel);
      if (!writes) continue;
      const auto word = [&](int tile, int half) { return Kv::pair(sums[tile][2 * half], sums[tile][2 * half + 1]); };
      DUNLIN_UNROLL
      for (int tile = 0; tile < kChannelsAtOnce / 8; tile += 2, out += kWarpSize) {
        store_streaming(out, {word(tile, 0), word(tile, 1), word(tile + 1, 0), word(tile + 1, 1)});
      }
    }
  }
}

struct MergeArguments {
  AttendCall call;
  Spans spans;
  GatherScratch scratch;
};

// A block takes a query, and each of its warps 16 channels.
template <class Kv>
DUNLIN_KERNEL(2 * Kv::kDim, 512 / Kv::kDim)
merge_results(const MergeArguments arguments) {
  constexpr int kTogether = 4;
  let_next_kernel_start();
  const AttendCall& call = arguments.call;
  const int row = block_index().x;
  const int unit = block_index().y;
  const Span span = arguments.spans.with_job(row);
  const int first_result = (row * call.groups.units + unit) * call.top_blocks;
  wait_for_earlier_kernels();

  MergedChannels merged[2];
  DUNLIN_NO_UNROLL
  for (int first = 0; first < call.top_blocks; first += kTogether) {
    uint4 words[kTogether];
    LaneTotals lane_totals[kTogether];
    DUNLIN_UNROLL
    for (int i = 0; i < kTogether; ++i) {
      const int result = first_result + first + i;
      const bool present = first + i < call.top_blocks;
      words[i] =
          present ? load_streaming(fragments_of<Kv>(arguments.scratch.results, result) + thread_index()) : uint4{};
      lane_totals[i] = present ? totals_of(arguments.scratch, result) : LaneTotals{{no_totals(), no_totals()}};
    }
    DUNLIN_UNROLL
    for (int half = 0; half < 2; ++half) {
      PartTotals totals[kTogether];
      float4 values[kTogether];
      DUNLIN_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        const float2 early = Kv::floats(half == 0 ? words[i].x : words[i].y);
        const float2 late = Kv::floats(half == 0 ? words[i].z : words[i].w);
        totals[i] = lane_totals[i].halves[half];
        values[i] = {early.x, early.y, late.x, late.y};
      }
      merged[half].add(totals, values);
    }
  }
  DUNLIN_UNROLL
  for (int half = 0; half < 2; ++half) {
    if (fragment_row(half) >= call.groups.heads(unit)) continue;
    const int column = (call.groups.first_head(unit) + fragment_row(half)) * Kv::kDim +
                       thread_index() / kWarpSize * 16 + fragment_column();
    auto* out = reinterpret_cast<uint32_t*>(call.out.row(span.first_row + row - span.first_job) + column);
    const uint2 pairs = merged[half].pairs(call);
    out[0] = pairs.x;
    out[4] = pairs.y;
  }
}

}  // namespace

void attend_by_block(Stream& stream, const AttendCall& call, int jobs, const GatherScratch& scratch, bool wgmma) {
  const BlockArguments arguments{call, scratch};
  with_kv_type(call.cache, [&]<class Kv>(Kv) {
    launch(stream, wgmma ? attend_block<Kv, true> : attend_block<Kv, false>,
           {{jobs}, kThreads, sizeof(BlockShared<Kv>)}, arguments);
  });
}

void merge_block_results(Stream& stream, const AttendCall& call, const Spans& spans, const GatherScratch& scratch) {
  const MergeArguments arguments{call, spans, scratch};
  with_kv_type(call.cache, [&]<class Kv>(Kv) {
    launch(stream, merge_results<Kv>, {{spans.jobs, call.groups.units}, 2 * Kv::kDim}, arguments);
  });
}

}  // namespace dunlin::cuda
