// Dense prefill on every chip. While the warps multiply with one tile, they hold the other's next block in registers.
#include "backend/cuda/attention/dense_job.cuh"
#include "backend/cuda/attention/merge_parts.cuh"

namespace dunlin::cuda {
namespace {

constexpr int kThreads = kDenseTilePairs / 16 * kWarpSize;

template <class Kv>
struct DenseShared {
  Tile<Kv> keys, values;
  QueryFragments<Kv> queries[kThreads / kWarpSize];
};

template <class Kv>
DUNLIN_KERNEL(kThreads, 1)
attend_tile(const DenseArguments arguments) {
  let_next_kernel_start();
  auto& shared = *shared_memory<DenseShared<Kv>>();
  const DenseJob<Kv, kDenseTilePairs> job(arguments);
  auto& queries = shared.queries[thread_index() / kWarpSize];
  const bool has_pairs = warp_index() * 16 < job.pairs;
  const uint8_t* keys = job.keys(job.first_block);
  wait_for_earlier_kernels();

  StagedBlock<Kv, kThreads> staged;
  staged.load(keys, job.tokens_from(job.first_block));
  DUNLIN_UNROLL
  for (int step = 0; step < Kv::kDim / 16; ++step) {
    queries[step][lane_index()] = load_query_fragment<Kv>(job.query(job.own_pair(0)), job.query(job.own_pair(1)), step);
  }

  Softmax softmax;
  Sums sums[Kv::kDim / 8] = {};
  DUNLIN_NO_UNROLL
  for (int block = job.first_block; block < job.end_block; ++block) {
    const bool more = block + 1 < job.end_block;
    staged.store(shared.keys);
    staged.load(keys + Kv::kBlockBytes, job.tokens_from(block));
    if (more) keys = job.keys(block + 1);
    sync_block();
    Fragment weights[kScoreTiles / 2] = {};
    if (has_pairs) {
      Sums scores[kScoreTiles];
      score_tile<Kv, false>(scores, queries, shared.keys);
      job.mask(scores, block);
      softmax.weigh<Kv>(scores, arguments.call.score_scale, weights);
      softmax.rescale(sums);
    }
    staged.store(shared.values);
    staged.load(keys, more ? job.tokens_from(block + 1) : 0);
    sync_block();
    if (has_pairs) add_tile<Kv, false>(sums, weights, shared.values);
  }
  job.write(sums, softmax, arguments.parts);
}

struct MergeArguments {
  AttendCall call;
  Spans spans;
  PartMerge merge;
};

DUNLIN_KERNEL(PartMerge::kThreads, 6) merge_tile_parts(const MergeArguments arguments) {
  let_next_kernel_start();
  const Span span = arguments.spans.with_job(block_index().x);
  const int row = block_index().x - span.first_job;
  arguments.merge.run(arguments.call, span.first_row + row, span.first_scratch + row * span.pieces, span.pieces);
}

}  // namespace

void attend_densely(Stream& stream, const AttendCall& call, const Spans& spans, Parts parts) {
  const DenseArguments arguments{call, spans, parts};
  with_kv_type(call.cache, [&]<class Kv>(Kv) {
    launch(stream, attend_tile<Kv>, {{spans.jobs}, kThreads, sizeof(DenseShared<Kv>)}, arguments);
  });
}

void merge_dense_parts(Stream& stream, const AttendCall& call, const Spans& spans, Parts parts) {
  const PartMerge merge(parts, spans.list[0].pieces);
  launch(stream, merge_tile_parts, merge.shape(call, spans.jobs), MergeArguments{call, spans, merge});
}

}  // namespace dunlin::cuda
