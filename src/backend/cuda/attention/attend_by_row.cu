// Decoding. A block of threads takes one unit of one row, over a piece of its keys. Each warp streams its own slices of
// them through its own stages, so the warps meet only at the end.
#include "backend/cuda/attention/attend_launches.h"
#include "backend/cuda/attention/kv_block.cuh"
#include "backend/cuda/attention/merge_parts.cuh"

namespace dunlin::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kSliceTokens = 16;
constexpr int kRoundTokens = kWarps * kSliceTokens;
constexpr int kBlockRounds = kPageTokens / kRoundTokens;

struct RowArguments {
  AttendCall call;
  Parts parts;
  int pieces;
  int piece_rounds, prefetched;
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
  if (arguments.pieces == 0 && step.run_count == step.rows) {
    const RowPlace place = step.places[index];
    return {index, place, 0, place.slot == kNoSlot ? 0 : 1};
  }
  const auto run_at = [&](int first) {
    const RowRun run = first + lane_index() < step.run_count ? step.runs[first + lane_index()] : RowRun{};
    return run.slot == kNoSlot || call.shares_blocks(run) ? RowRun{} : run;
  };
  const auto rounds_of = [&](const RowRun& run) {
    return divide_up(call.visible_tokens(run.first_position), int{kRoundTokens});
  };
  int all_rounds = 0;
  for (int first = 0; first < step.run_count; first += kWarpSize) {
    const RowRun run = run_at(first);
    all_rounds += run.rows * rounds_of(run);
  }
  all_rounds = std::max(warp_sum(all_rounds), 1);

  int earlier_parts = 0;
  for (int first = 0; first < step.run_count; first += kWarpSize) {
    const RowRun run = run_at(first);
    const int rounds = rounds_of(run);
    const int pieces = std::clamp(rounds * arguments.pieces / all_rounds, 1, divide_up(rounds, arguments.piece_rounds));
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

// Rows are padded, so that load_matrices() meets no bank conflict.
template <class Kv>
struct RowShared {
  static constexpr int kStages = Kv::kRowBytes > 128 ? 2 : 4;

  using Slice = uint8_t[kSliceTokens][Kv::kRowBytes + 16];
  struct Stage {
    Slice keys, values;
  };
  struct Result {
    float sums[kUnitHeads][Kv::kDim + 8];
    PartTotals totals[kUnitHeads];
  };
  union alignas(16) OfWarp {
    Stage stages[kStages];
    Result result;
  };

  OfWarp warps[kWarps];
  uint32_t queries[kUnitHeads][Kv::kDim / 2 + 4];
};

// Tokens that are not present become zeros, whatever the page holds.
template <class Kv>
DUNLIN_DEVICE void copy_slice(typename RowShared<Kv>::Slice& slice, const uint8_t* first_token, int present) {
  constexpr int kRowLanes = Kv::kRowBytes / 16;
  const int byte = lane_index() % kRowLanes * 16;
  DUNLIN_UNROLL
  for (int first = 0; first < kSliceTokens; first += kWarpSize / kRowLanes) {
    const int token = first + lane_index() / kRowLanes;
    copy_async(&slice[token][byte], first_token + (kv_offset(Kv::kDim, token, 0) * Kv::kValueBytes + byte),
               token < present);
  }
}

// From FP8 keys lane t gets channels 4t to 4t + 3 of each 16, so the queries are stored to match.
template <class Kv>
DUNLIN_DEVICE void store_query_channels(uint32_t* head, int channel, float4 values) {
  const int word = Kv::kFp8 ? channel / 16 * 8 + channel / 4 % 4 : channel / 2;
  head[word] = Kv::pair(values.x, values.y);
  head[word + (Kv::kFp8 ? 4 : 1)] = Kv::pair(values.z, values.w);
}

template <class Kv>
DUNLIN_DEVICE void score_slice(Sums (&scores)[2], const Fragment (&queries)[Kv::kDim / 16],
                               const typename RowShared<Kv>::Slice& keys) {
  Sums odd[2] = {};  // halves the chains of dependent products
  const uint8_t* row = &keys[lane_index() % 16][lane_index() / 16 * 16];
  DUNLIN_UNROLL
  for (int i = 0; i < Kv::kRowBytes / 32; ++i, row += 32) {
    const Fragment words = load_matrices(row);
    DUNLIN_UNROLL
    for (int tile = 0; tile < 2; ++tile) {
      if constexpr (Kv::kFp8) {
        mma<Kv::kHalf>(scores[tile], queries[2 * i], widen_low(words[tile]), widen_high(words[tile]));
        mma<Kv::kHalf>(odd[tile], queries[2 * i + 1], widen_low(words[tile + 2]), widen_high(words[tile + 2]));
      } else {
        mma<Kv::kHalf>(i % 2 == 0 ? scores[tile] : odd[tile], queries[i], words[tile], words[tile + 2]);
      }
    }
  }
  DUNLIN_UNROLL
  for (int i = 0; i < 8; ++i) scores[i / 4][i % 4] += odd[i / 4][i % 4];
}

// With FP8 values, two neighbouring tiles of sums hold the even and the odd ones of 16 channels.
template <class Kv>
DUNLIN_DEVICE void add_slice(Sums (&sums)[Kv::kDim / 8], const Fragment& weights,
                             const typename RowShared<Kv>::Slice& values) {
  const uint8_t* row = &values[lane_index() % 16][lane_index() / 16 * 16];
  DUNLIN_UNROLL
  for (int i = 0; i < Kv::kRowBytes / 32; ++i, row += 32) {
    const Fragment words = load_matrices<true>(row);
    DUNLIN_UNROLL
    for (int half = 0; half < 2; ++half) {
      if constexpr (Kv::kFp8) {
        const uint32_t early = pick_bytes(words[2 * half], 0, 0x3120);
        const uint32_t late = pick_bytes(words[2 * half + 1], 0, 0x3120);
        mma<Kv::kHalf>(sums[4 * i + 2 * half], weights, widen_low(early), widen_low(late));
        mma<Kv::kHalf>(sums[4 * i + 2 * half + 1], weights, widen_high(early), widen_high(late));
      } else {
        mma<Kv::kHalf>(sums[2 * i + half], weights, words[2 * half], words[2 * half + 1]);
      }
    }
  }
}

template <class Kv>
DUNLIN_DEVICE void store_result(typename RowShared<Kv>::Result& result, const Sums (&sums)[Kv::kDim / 8],
                                const Softmax& softmax) {
  DUNLIN_UNROLL
  for (int half = 0; half < 2; ++half) {
    const PartTotals totals = softmax.totals(half);
    if (fragment_column() == 0) result.totals[fragment_row(half)] = totals;
    float* row = result.sums[fragment_row(half)];
    DUNLIN_UNROLL
    for (int tile = 0; tile < Kv::kDim / 8; ++tile) {
      if constexpr (Kv::kFp8) {
        *reinterpret_cast<float2*>(&row[tile / 2 * 16 + 2 * fragment_column() + tile % 2 * 2]) = {
            sums[tile / 2 * 2][2 * half + tile % 2], sums[tile / 2 * 2 + 1][2 * half + tile % 2]};
      } else {
        *reinterpret_cast<float2*>(&row[8 * tile + fragment_column()]) = {sums[tile][2 * half],
                                                                          sums[tile][2 * half + 1]};
      }
    }
  }
}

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

  // Each lane holds the page of one of the next 32 visible blocks.
  int page = 0;
  const auto find_pages = [&](int rank) {
    rank += lane_index();
    if (rank >= end_rank) return;
    page = call.step.pages(job.place.slot)[selects ? call.chosen_blocks(job.row, kv_head)[rank] : rank];
  };
  if (!selects) {
    find_pages(first_rank);
    if (thread_index() < std::min(end_rank - first_rank, arguments.prefetched)) {
      prefetch_to_l2(call.cache.keys(page, kv_head), 2 * Kv::kBlockBytes);
    }
  }
  wait_for_earlier_kernels();

  // A thread's share of the unit, when loading queries and when writing results.
  constexpr int kHeadThreads = Kv::kDim / 4;
  constexpr int kHeadsAtOnce = kThreads / kHeadThreads;
  const int own_head = thread_index() / kHeadThreads;
  const int channel = thread_index() % kHeadThreads * 4;
  float4 own_queries[kUnitHeads / kHeadsAtOnce];
  DUNLIN_UNROLL
  for (int i = 0; i < kUnitHeads / kHeadsAtOnce; ++i) {
    const int head = first_head + std::min(own_head + i * kHeadsAtOnce, heads - 1);
    own_queries[i] = *reinterpret_cast<const float4*>(call.heads.row(job.row) + (head * Kv::kDim + channel));
  }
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
  for (int i = 0; i < kUnitHeads / kHeadsAtOnce; ++i) {
    store_query_channels<Kv>(shared.queries[own_head + i * kHeadsAtOnce], channel, own_queries[i]);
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

  DUNLIN_UNROLL
  for (int i = 0; i < kUnitHeads / kHeadsAtOnce; ++i) {
    const int head = own_head + i * kHeadsAtOnce;
    PartTotals totals[kWarps];
    float4 values[kWarps];
    DUNLIN_UNROLL
    for (int from = 0; from < kWarps; ++from) {
      totals[from] = shared.warps[from].result.totals[head];
      values[from] = *reinterpret_cast<const float4*>(&shared.warps[from].result.sums[head][channel]);
    }
    MergedChannels merged;
    merged.add(totals, values);
    if (head >= heads) continue;
    if (job.pieces == 1) {
      merged.write(call, job.row, (first_head + head) * Kv::kDim + channel);
    } else {
      const int part = (job.first_part + job.piece) * call.cache.shape.query_heads + first_head + head;
      *reinterpret_cast<float4*>(arguments.parts.values + (part * Kv::kDim + channel)) = merged.sums;
      if (channel == 0) arguments.parts.totals[part] = merged.totals;
    }
  }
}

DUNLIN_KERNEL(kMergeThreads, 4) merge_row_parts(const RowArguments arguments) {
  let_next_kernel_start();
  const RowJob job = find_job<true>(arguments, block_index().x);
  merge_parts(arguments.call, arguments.parts, job.row, job.first_part, job.pieces);
}

}  // namespace

void attend_by_row(Stream& stream, const AttendCall& call, int rows, int pieces, Parts parts) {
  const int piece_rounds = knob("ROUNDS", 2);
  const bool sparse = call.top_blocks > 0;
  if (sparse) pieces = std::min(pieces, rows * divide_up(call.top_blocks * kBlockRounds, piece_rounds));
  // Sparse rows are never much longer than the rest, so when there are many the merge can be saved.
  if (pieces < 2 * (sparse ? rows : 1)) pieces = 0;
  const RowArguments arguments{call, parts, pieces, piece_rounds, knob("PREFETCH", 2)};
  // A row whose share is less than one piece has a job too.
  const int jobs = pieces == 0 ? rows : pieces + rows - 1;
  with_kv_type(call.cache, [&]<class Kv>(Kv) {
    launch(stream, attend_row<Kv>, {{jobs * call.groups.units}, kThreads, sizeof(RowShared<Kv>)}, arguments);
  });
  if (pieces > 0) launch(stream, merge_row_parts, merge_shape(call, std::min(rows, pieces / 2)), arguments);
}

}  // namespace dunlin::cuda
