// Decoding. A block of threads takes one unit of one row, over a piece of its keys. Each warp streams its own slices of
// them through its own stages, so the warps meet only at the end.
#include "backend/cuda/attention/attend_launches.h"
#include "backend/cuda/attention/kv_slice.cuh"
#include "backend/cuda/attention/merge_parts.cuh"

namespace dunlin::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRoundTokens = kWarps * kSliceTokens;
constexpr int kBlockRounds = kPageTokens / kRoundTokens;
constexpr int kNearPages = 2048;      // a longer page table stays in global memory
constexpr int kPrefetchedBlocks = 2;  // while earlier kernels run

struct RowArguments {
  AttendCall call;
  PartMerge merge;
  int pieces;       // for the device to deal among the rows
  int even_pieces;  // or, if not 0, of each row
};

struct RowJob {
  int row = 0;
  RowPlace place;
  int piece = 0;
  int pieces = 0;  // none: there is no such job
  int first_part = 0;
};

// Finds job `index` of the attention kernel, which has one for each piece of a row, or of the merge, which has one for
// each split row. Lengths are only known here, because a graph serves them all.
template <bool kMerging>
DUNLIN_DEVICE RowJob find_job(const RowArguments& arguments, int index) {
  const AttendCall& call = arguments.call;
  const StepView& step = call.step;
  if (const int pieces = arguments.even_pieces; pieces > 0) {
    if (kMerging) return {index, {}, 0, pieces, index * pieces};
    const int row = index / pieces;
    const RowPlace place = step.places[row];
    return {row, place, index % pieces, place.slot == kNoSlot ? 0 : pieces, row * pieces};
  }
  const auto run_at = [&](int first) {
    const RowRun run = first + lane_index() < step.run_count ? step.runs[first + lane_index()] : RowRun{};
    return run.slot == kNoSlot || call.shares_blocks(run) ? RowRun{} : run;
  };
  const auto rounds_of = [&](const RowRun& run) {
    return divide_up(call.visible_tokens(run.first_position), int{kRoundTokens});
  };
  int all_rounds = 0;
  DUNLIN_NO_UNROLL
  for (int first = 0; first < step.run_count; first += kWarpSize) {
    const RowRun run = run_at(first);
    all_rounds += run.rows * rounds_of(run);
  }
  all_rounds = std::max(warp_sum(all_rounds), 1);

  int earlier_parts = 0;
  for (int first = 0; first < step.run_count; first += kWarpSize) {
    const RowRun run = run_at(first);
    const int rounds = rounds_of(run);
    const int pieces = std::clamp(rounds * arguments.pieces / all_rounds, 1, rounds);
    const int split_rows = pieces > 1 ? run.rows : 0;
    const int jobs = kMerging ? split_rows : run.rows * pieces;
    const int jobs_end = running_sum(jobs);
    const int parts_end = earlier_parts + running_sum(split_rows * pieces);
    if (const int lane = count_bits(ballot(jobs_end <= index)); lane < kWarpSize) {
      const int job = index - shuffle(jobs_end - jobs, lane);
      const int row_pieces = shuffle(pieces, lane);
      const int row = kMerging ? job : job / row_pieces;
      return {shuffle(run.first_row, lane) + row,
              {shuffle(run.slot, lane), shuffle(run.first_position, lane) + row},
              kMerging ? 0 : job % row_pieces,
              row_pieces,
              shuffle(parts_end - split_rows * pieces, lane) + row * row_pieces};
    }
    index -= shuffle(jobs_end, kWarpSize - 1);
    earlier_parts = shuffle(parts_end, kWarpSize - 1);
  }
  return {};
}

template <class Kv>
struct RowShared {
  static constexpr int kStages = Kv::kRowBytes > 128 ? 2 : 4;

  struct Stage {
    Slice<Kv> keys, values;
  };
  union alignas(16) OfWarp {
    Stage stages[kStages];
    WarpResult<Kv> result;
  };

  OfWarp warps[kWarps];
  uint32_t queries[kUnitHeads][Kv::kDim / 2 + 4];
  int pages[kNearPages];
};

template <class Kv>
DUNLIN_KERNEL(kThreads, 2)
attend_row(const RowArguments arguments) {
  let_next_kernel_start();
  using Shared = RowShared<Kv>;
  const AttendCall& call = arguments.call;
  const int unit = block_index().x % call.groups.units;
  const RowJob job = find_job<false>(arguments, block_index().x / call.groups.units);
  if (job.pieces == 0) return wait_for_earlier_kernels();

  Shared& shared = *shared_memory<Shared>();
  const int warp = warp_index();
  const int kv_head = call.groups.kv_head(unit);
  const int first_head = call.groups.first_head(unit);
  const int heads = call.groups.heads(unit);
  const bool selects = call.selects(job.place.position);
  const int tokens = call.visible_tokens(job.place.position);
  const int rounds = divide_up(tokens, int{kRoundTokens});
  const int first_round = job.piece * rounds / job.pieces;
  const int end_round = (job.piece + 1) * rounds / job.pieces;
  const int first_rank = first_round / kBlockRounds;
  const int end_rank = divide_up(end_round, int{kBlockRounds});

  // A split row has little work, so each trip to memory counts: its page table comes before its choice of blocks.
  const int* pages = call.step.pages(job.place.slot);
  if (const int own = job.place.position / kPageTokens; selects && job.pieces > 1 && own < kNearPages) {
    DUNLIN_UNROLL
    for (int first = 0; first < kNearPages; first += kThreads) {
      if (first + thread_index() <= own) shared.pages[first + thread_index()] = pages[first + thread_index()];
    }
    pages = shared.pages;
    sync_block();
  }
  // Each lane holds the page of one of the next 32 visible blocks.
  int page = 0;
  const auto find_pages = [&](int rank) {
    rank += lane_index();
    if (rank < end_rank) page = pages[selects ? call.chosen_blocks(job.row, kv_head)[rank] : rank];
  };
  if (!selects) {
    find_pages(first_rank);
    if (thread_index() < std::min(end_rank - first_rank, int{kPrefetchedBlocks})) {
      prefetch_to_l2(call.cache.keys(page, kv_head), 2 * Kv::kBlockBytes);
    }
  }

  // When it loads queries and writes results, a thread has quads of one head's channels.
  constexpr int kHeadThreads = kThreads / kUnitHeads;
  constexpr int kQuadStride = 4 * kHeadThreads;
  constexpr int kQuads = Kv::kDim / kQuadStride;
  const int own_head = thread_index() / kHeadThreads;
  const int channel = thread_index() % kHeadThreads * 4;
  const int head = first_head + std::min(own_head, heads - 1);
  const int column = head * Kv::kDim + channel;
  const float* const query = call.heads.row(job.row) + column;
  wait_for_earlier_kernels();
  float4 quads[kQuads];
  DUNLIN_UNROLL
  for (int i = 0; i < kQuads; ++i) quads[i] = reinterpret_cast<const float4*>(query)[ptrdiff_t{i} * kHeadThreads];
  if (selects) find_pages(first_rank);

  const auto tokens_from = [&](int round) { return tokens - round * kRoundTokens - warp * kSliceTokens; };
  const auto stage_of = [&](int round) -> auto& {
    return shared.warps[warp].stages[static_cast<unsigned>(round) % Shared::kStages];
  };
  const auto copy_round = [&](int round) {
    if (round < end_round) {
      const int rank = round / kBlockRounds;
      const int lane = (rank - first_rank) % kWarpSize;
      if (lane == 0 && rank > first_rank && round % kBlockRounds == 0) find_pages(rank);
      const int token = round % kBlockRounds * kRoundTokens + warp * kSliceTokens;
      const uint8_t* keys = call.cache.keys(shuffle(page, lane), kv_head);
      keys += static_cast<ptrdiff_t>(kv_offset(Kv::kDim, token, 0) * Kv::kValueBytes);
      copy_slice<Kv>(stage_of(round).keys, keys, tokens_from(round));
      copy_slice<Kv>(stage_of(round).values, keys + Kv::kBlockBytes, tokens_from(round));
    }
    commit_copies();
  };
  DUNLIN_NO_UNROLL
  for (int i = 0; i < Shared::kStages; ++i) copy_round(first_round + i);

  DUNLIN_UNROLL
  for (int i = 0; i < kQuads; ++i) {
    store_query_channels<Kv>(shared.queries[own_head], channel + i * kQuadStride, quads[i]);
  }
  sync_block();
  Fragment queries[Kv::kDim / 16];
  DUNLIN_UNROLL
  for (int i = 0; i < Kv::kDim / 16; ++i) {
    queries[i] = load_matrices(&shared.queries[lane_index() % 16][8 * i + lane_index() / 16 * 4]);
  }

  Softmax softmax;
  Sums sums[Kv::kDim / 8] = {};
  DUNLIN_NO_UNROLL
  for (int round = first_round; round < end_round; ++round) {
    wait_for_copies<Shared::kStages - 1>();
    sync_warp();
    Sums scores[2] = {};
    score_slice<Kv>(scores, queries, stage_of(round).keys);
    mask_scores(scores, tokens_from(round) - 1, tokens_from(round) - 1);
    Fragment weights[1];
    softmax.weigh<Kv>(scores, call.score_scale, weights);
    if (round > first_round) softmax.rescale(sums);
    add_slice<Kv>(sums, weights[0], stage_of(round).values);
    sync_warp();
    copy_round(round + Shared::kStages);
  }
  store_result<Kv>(shared.warps[warp].result, sums, softmax);
  sync_block();

  MergedChannels merged[kQuads];
  DUNLIN_UNROLL
  for (int i = 0; i < kQuads; ++i) {
    PartTotals totals[kWarps];
    float4 values[kWarps];
    DUNLIN_UNROLL
    for (int from = 0; from < kWarps; ++from) {
      const auto& result = shared.warps[from].result;
      totals[from] = result.totals[own_head];
      values[from] = *reinterpret_cast<const float4*>(&result.sums[own_head][channel + i * kQuadStride]);
    }
    merged[i].add(totals, values);
  }
  if (own_head >= heads) return;
  if (job.pieces == 1) {
    DUNLIN_UNROLL
    for (int i = 0; i < kQuads; ++i) merged[i].write(call, job.row, column + i * kQuadStride);
    return;
  }
  const Parts& parts = arguments.merge.parts;
  const int part = (job.first_part + job.piece) * call.cache.shape.query_heads + head;
  float* const out = parts.values + (part * Kv::kDim + channel);
  DUNLIN_UNROLL
  for (int i = 0; i < kQuads; ++i) reinterpret_cast<float4*>(out)[ptrdiff_t{i} * kHeadThreads] = merged[i].sums;
  if (channel == 0) parts.totals[part] = merged[0].totals;
}

DUNLIN_KERNEL(PartMerge::kThreads, 6) merge_row_parts(const RowArguments arguments) {
  let_next_kernel_start();
  const RowJob job = find_job<true>(arguments, block_index().x);
  arguments.merge.run(arguments.call, job.row, job.first_part, job.pieces);
}

}  // namespace

void attend_by_row(Stream& stream, const AttendCall& call, int rows, int pieces, Parts parts) {
  // Sparse rows are never very long, so they can be split alike, or not at all, which saves the merge.
  const bool even = call.step.run_count == call.step.rows && (call.top_blocks > 0 || pieces < 2);
  const int even_pieces = even ? std::max(std::min(pieces / rows, call.top_blocks * kBlockRounds), 1) : 0;
  const RowArguments arguments{call, {parts, even ? even_pieces : pieces / rows}, pieces, even_pieces};
  // A row whose share is less than one piece has a job too.
  const int jobs = even ? rows * even_pieces : std::max(pieces, 1) + rows - 1;
  const int split_rows = even ? (even_pieces > 1 ? rows : 0) : std::min(rows, pieces / 2);
  with_kv_type(call.cache, [&]<class Kv>(Kv) {
    launch(stream, attend_row<Kv>, {{jobs * call.groups.units}, kThreads, sizeof(RowShared<Kv>)}, arguments);
  });
  if (split_rows > 0) launch(stream, merge_row_parts, arguments.merge.shape(call, split_rows), arguments);
}

}  // namespace dunlin::cuda
