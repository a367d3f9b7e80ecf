// The start of sparse prefill. The first blocks of threads each sort one unit of a span by chosen block, and cut the
// result into jobs; the others meanwhile round the queries. The order of a block's readers varies, and changes nothing.
#include "backend/cuda/attention/attend_launches.h"
#include "backend/cuda/attention/kv_tile.cuh"

namespace dunlin::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kWarpSums = 2 * kWarps;  // for two sums, ahead of the counters in shared memory

struct SortArguments {
  AttendCall call;
  Spans spans;
  GatherScratch scratch;
};

// The sum over lower threads, and over all.
DUNLIN_DEVICE int sum_of_earlier(int value, int* warp_sums, int& all) {
  const int in_warp = running_sum(value);
  if (lane_index() == kWarpSize - 1) warp_sums[thread_index() / kWarpSize] = in_warp;
  sync_block();
  const int sum = warp_sums[lane_index()];
  all = warp_sum(sum);
  return warp_sum(lane_index() < thread_index() / kWarpSize ? sum : 0) + in_warp - value;
}

// Calls visit(row, rank, block) for every choice, with several loads in flight.
template <class Visit>
DUNLIN_DEVICE void visit_choices(const AttendCall& call, const Span& span, int kv_head, Visit visit) {
  constexpr int kTogether = 8;
  const int choices = span.rows * call.top_blocks;
  for (int first = thread_index(); first < choices; first += kTogether * kThreads) {
    int rows[kTogether];
    int blocks[kTogether];
    DUNLIN_UNROLL
    for (int i = 0; i < kTogether; ++i) {
      const int choice = std::min(first + i * kThreads, choices - 1);
      rows[i] = choice / call.top_blocks;
      blocks[i] = call.chosen_blocks(span.first_row + rows[i], kv_head)[choice - rows[i] * call.top_blocks];
    }
    DUNLIN_UNROLL
    for (int i = 0; i < kTogether; ++i) {
      const int choice = first + i * kThreads;
      if (choice < choices) visit(rows[i], choice - rows[i] * call.top_blocks, blocks[i]);
    }
  }
}

DUNLIN_DEVICE void sort_unit(const AttendCall& call, const Span& span, int unit, const GatherScratch& scratch) {
  int* const warp_sums = shared_memory<int>();
  int* const counters = warp_sums + kWarpSums;
  const int kv_head = call.groups.kv_head(unit);
  const int blocks = span.blocks();
  for (int block = thread_index(); block < blocks; block += kThreads) counters[block] = 0;
  sync_block();
  visit_choices(call, span, kv_head, [&](int, int, int block) { atomic_add(&counters[block], 1); });
  sync_block();

  const int each = divide_up(blocks, int{kThreads});
  const int first_block = thread_index() * each;
  const int end_block = std::min(first_block + each, blocks);
  int own_readers = 0;
  int own_jobs = 0;
  for (int block = first_block; block < end_block; ++block) {
    own_readers += counters[block];
    own_jobs += divide_up(counters[block], int{kJobReaders});
  }
  int all_readers = 0;
  int all_jobs = 0;
  int reader = sum_of_earlier(own_readers, warp_sums, all_readers);
  int job = sum_of_earlier(own_jobs, warp_sums + kWarps, all_jobs);
  reader += span.first_job * call.groups.units * call.top_blocks + unit * all_readers;

  const int most_jobs = most_gather_jobs(span.rows, blocks, call.top_blocks);
  GatherJob* const jobs = scratch.jobs + (span.first_scratch + unit * most_jobs);
  for (int block = first_block; block < end_block; ++block) {
    const int readers = counters[block];
    const int page = call.step.pages(span.slot)[block];
    const int tokens = std::min(span.first_position + span.rows - block * kPageTokens, int{kPageTokens});
    counters[block] = reader;
    for (int first = 0; first < readers; first += kJobReaders) {
      jobs[job++] = {page, reader + first, std::min(readers - first, int{kJobReaders}), static_cast<uint16_t>(kv_head),
                     static_cast<uint16_t>(tokens)};
    }
    reader += readers;
  }
  for (int unused = all_jobs + thread_index(); unused < most_jobs; unused += kThreads) jobs[unused] = {};
  sync_block();

  visit_choices(call, span, kv_head, [&](int row, int rank, int block) {
    const int last_token = std::min(span.first_position + row - block * kPageTokens, kPageTokens - 1);
    scratch.readers[atomic_add(&counters[block], 1)] = {(span.first_job + row) * call.groups.units + unit,
                                                        static_cast<uint16_t>(rank), static_cast<uint16_t>(last_token)};
  });
}

template <class Kv>
DUNLIN_DEVICE void round_query(const SortArguments& arguments, int query) {
  const AttendCall& call = arguments.call;
  const int row = query / call.groups.units;
  const int unit = query % call.groups.units;
  if (row >= arguments.spans.jobs) return;
  const Span span = arguments.spans.with_job(row);
  const auto head = [&](int half) {
    const int index = call.groups.first_head(unit) + std::min(fragment_row(half), call.groups.heads(unit) - 1);
    return &call.heads.row(span.first_row + row - span.first_job)[index * Kv::kDim];
  };
  uint4 words[Kv::kDim / 16];
  DUNLIN_UNROLL
  for (int step = 0; step < Kv::kDim / 16; ++step) words[step] = load_query_fragment<Kv>(head(0), head(1), step);
  auto* out = reinterpret_cast<uint4*>(arguments.scratch.queries + static_cast<size_t>(query) * kUnitHeads * Kv::kDim);
  DUNLIN_UNROLL
  for (int step = 0; step < Kv::kDim / 16; ++step) out[step * kWarpSize + lane_index()] = words[step];
}

template <class Kv>
DUNLIN_KERNEL(kThreads, 1)
sort_queries(const SortArguments arguments) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int units = arguments.call.groups.units;
  const int index = block_index().x;
  if (const int sorters = arguments.spans.count * units; index >= sorters) {
    round_query<Kv>(arguments, (index - sorters) * kWarps + thread_index() / kWarpSize);
  } else {
    const Span span = arguments.spans.list[index / units];
    sort_unit(arguments.call, span, index % units, arguments.scratch);
  }
}

}  // namespace

void sort_queries_by_block(Stream& stream, const AttendCall& call, const Spans& spans, const GatherScratch& scratch) {
  int most_blocks = 0;
  for (int i = 0; i < spans.count; ++i) most_blocks = std::max(most_blocks, spans.list[i].blocks());
  const int units = call.groups.units;
  const LaunchShape shape{{spans.count * units + divide_up(spans.jobs * units, kWarps)},
                          kThreads,
                          (kWarpSums + most_blocks) * int{sizeof(int)}};
  const SortArguments arguments{call, spans, scratch};
  with_kv_type(call.cache, [&]<class Kv>(Kv) { launch(stream, sort_queries<Kv>, shape, arguments); });
}

}  // namespace dunlin::cuda
