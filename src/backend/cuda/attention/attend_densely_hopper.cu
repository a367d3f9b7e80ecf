// Dense prefill with wgmma. One warpgroup fills a ring of tiles. Three multiply, so that the tensor cores have work
// while any of them is at its softmax.
#include "backend/cuda/attention/dense_job.cuh"

namespace dunlin::cuda {
namespace {

constexpr int kGroupPairs = 64;
constexpr int kGroups = kHopperTilePairs / kGroupPairs;
constexpr int kThreads = (kGroups + 1) * kWarpgroupSize;
constexpr int kLoaderRegisters = 32;
constexpr int kGroupRegisters = 160;
constexpr unsigned kSlots = 4;  // keys and values alternate
constexpr unsigned kRawSlots = 2;
constexpr int kLoaderBarrier = 1 + kGroups;

template <class Kv>
using HopperJob = DenseJob<Kv, kHopperTilePairs>;

template <class Kv>
struct HopperShared {
  Tile<Kv> ring[kSlots];
  Tile<Kv, kGroupPairs> queries[kGroups];
  uint8_t raw[kRawSlots][Kv::kFp8 ? Kv::kBlockBytes : 16];  // FP8 blocks, until they are widened
  Barrier filled[kSlots], emptied[kSlots], landed[kRawSlots];
};

template <class Kv>
DUNLIN_DEVICE void fill_ring(HopperShared<Kv>& shared, const HopperJob<Kv>& job) {
  using Share = TileShare<Kv, kWarpgroupSize>;
  const bool leader = thread_index() % kWarpgroupSize == 0;
  const auto copy_raw = [&](const uint8_t* keys, int part) {
    arrive_expecting(shared.landed[part], Kv::kBlockBytes);
    copy_bulk(shared.raw[part], &keys[part * Kv::kBlockBytes], Kv::kBlockBytes, shared.landed[part], Reuse::kLikely);
  };
  const uint8_t* keys = job.keys(job.first_block);
  if (Kv::kFp8 && leader) {
    copy_raw(keys, 0);
    copy_raw(keys, 1);
  }
  unsigned turn = 0;
  DUNLIN_NO_UNROLL
  for (int block = job.first_block; block < job.end_block; ++block) {
    const bool more = block + 1 < job.end_block;
    const uint8_t* next_keys = job.keys(more ? block + 1 : block);
    DUNLIN_NO_UNROLL
    for (int part = 0; part < 2; ++part, ++turn) {
      Tile<Kv>& tile = shared.ring[turn % kSlots];
      const int tokens = job.tokens_from(block);
      wait_for_phase(shared.emptied[turn % kSlots], (turn / kSlots + 1) % 2);
      if constexpr (Kv::kFp8) {
        wait_for_phase(shared.landed[part], turn / kRawSlots % 2);
        constexpr int kTogether = 4;
        DUNLIN_NO_UNROLL
        for (int first = 0; first < Share::kCount; first += kTogether) {
          uint2 codes[kTogether];
          DUNLIN_UNROLL
          for (int i = 0; i < kTogether; ++i) {
            codes[i] = Share::present(first + i, tokens) ? *Share::source(shared.raw[part], first + i) : uint2{};
          }
          DUNLIN_UNROLL
          for (int i = 0; i < kTogether; ++i) *Share::target(tile, first + i) = widen(codes[i]);
        }
      } else {
        DUNLIN_NO_UNROLL
        for (int i = 0; i < Share::kCount; ++i) {
          copy_async(Share::target(tile, i), Share::source(&keys[part * Kv::kBlockBytes], i),
                     Share::present(i, tokens));
        }
        commit_copies();
        if (leader && more) prefetch_to_l2(&next_keys[part * Kv::kBlockBytes], Kv::kBlockBytes);
        wait_for_copies<0>();
      }
      fence_async_proxy();
      sync_threads(kLoaderBarrier, kWarpgroupSize);
      if (leader) arrive(shared.filled[turn % kSlots]);
      if (Kv::kFp8 && leader && more) copy_raw(next_keys, part);
    }
    keys = next_keys;
  }
}

template <class Kv>
DUNLIN_DEVICE void load_queries(Tile<Kv, kGroupPairs>& tile, const HopperJob<Kv>& job, int group) {
  constexpr int kPieces = Kv::kDim / 8;
  const int piece = thread_index() % kPieces;
  DUNLIN_UNROLL
  for (int first = 0; first < kGroupPairs; first += kWarpgroupSize / kPieces) {
    const int line = first + thread_index() % kWarpgroupSize / kPieces;
    const auto* source = reinterpret_cast<const float4*>(&job.query(group * kGroupPairs + line)[8 * piece]);
    const float4 low = source[0];
    const float4 high = source[1];
    *reinterpret_cast<uint4*>(&tile.bytes[tile.offset(line, piece)]) = {
        Kv::pair(low.x, low.y), Kv::pair(low.z, low.w), Kv::pair(high.x, high.y), Kv::pair(high.z, high.w)};
  }
  fence_async_proxy();
  sync_threads(1 + group, kWarpgroupSize);
}

template <class Kv, int kVariant>
DUNLIN_DEVICE void multiply(HopperShared<Kv>& shared, const HopperJob<Kv>& job, const DenseArguments& arguments,
                            int group) {
  load_queries(shared.queries[group], job, group);
  const uint64_t queries = swizzled_tile(shared.queries[group].bytes);
  const auto release = [&](unsigned turn) {
    sync_warp();
    if (lane_index() == 0) arrive(shared.emptied[turn % kSlots]);
  };
  const bool ordered = kVariant > 0 && job.pairs > 2 * kGroupPairs;
  const int next = group == kGroups - 1 ? 0 : group + 1;
  if (ordered && group == kGroups - 1) arrive_threads(5, 2 * kWarpgroupSize);
  Softmax softmax;
  Sums sums[Kv::kDim / 8] = {};
  unsigned turn = 0;
  DUNLIN_NO_UNROLL
  for (int block = job.first_block; block < job.end_block; ++block, turn += 2) {
    Sums scores[kScoreTiles];
    const uint64_t keys = swizzled_tile(shared.ring[turn % kSlots].bytes);
    wait_for_phase(shared.filled[turn % kSlots], turn / kSlots % 2);
    const bool pass_on = ordered && (next > 0 || block + 1 < job.end_block);
    if (ordered) sync_threads(5 + group, 2 * kWarpgroupSize);
    begin_wgmma();
    DUNLIN_UNROLL
    for (int step = 0; step < Kv::kDim / 16; ++step) {
      wgmma<kPageTokens, Kv::kHalf>(scores, queries + Tile<Kv, kGroupPairs>::descriptor_step(step),
                                    keys + Tile<Kv>::descriptor_step(step), step > 0);
    }
    commit_wgmma();
    if (kVariant == 2 && pass_on) arrive_threads(5 + next, 2 * kWarpgroupSize);
    wait_for_wgmma<0>();
    pin_all(scores);
    if (kVariant == 1 && pass_on) arrive_threads(5 + next, 2 * kWarpgroupSize);
    release(turn);

    job.mask(scores, block);
    Fragment weights[kScoreTiles / 2];
    softmax.weigh<Kv>(scores, arguments.call.score_scale, weights);
    softmax.rescale(sums);
    wait_for_phase(shared.filled[(turn + 1) % kSlots], turn / kSlots % 2);
    add_tile<Kv, true>(sums, weights, shared.ring[(turn + 1) % kSlots]);
    release(turn + 1);
  }
  job.write(sums, softmax, arguments.parts);
}

template <class Kv, int kVariant>
DUNLIN_KERNEL(kThreads, 1)
attend_tile_on_hopper(const DenseArguments arguments) {
  if (!has_wgmma()) return;
  let_next_kernel_start();
  auto& shared = *shared_memory<HopperShared<Kv>>();
  const HopperJob<Kv> job(arguments);
  const int groups = divide_up(job.pairs, int{kGroupPairs});
  if (thread_index() < int{kSlots}) {
    init_barrier(shared.filled[thread_index()], 1);
    if (thread_index() < int{kRawSlots}) init_barrier(shared.landed[thread_index()], 1);
    init_barrier(shared.emptied[thread_index()], groups * kWarpgroupSize / kWarpSize);
  }
  sync_block();
  wait_for_earlier_kernels();
  if (const int group = warp_index() / 4; group == kGroups) {
    release_registers<kLoaderRegisters>();
    fill_ring(shared, job);
  } else {
    claim_registers<kGroupRegisters>();
    if (group < groups) multiply<Kv, kVariant>(shared, job, arguments, group);
  }
}

}  // namespace

void attend_densely_on_hopper(Stream& stream, const AttendCall& call, const Spans& spans, Parts parts) {
  const DenseArguments arguments{call, spans, parts};
  with_kv_type(call.cache, [&]<class Kv>(Kv) {
    launch(stream,
           knob("ORDER", 2) == 2 ? attend_tile_on_hopper<Kv, 2>
           : knob("ORDER", 2)    ? attend_tile_on_hopper<Kv, 1>
                                 : attend_tile_on_hopper<Kv, 0>,
           {{spans.jobs}, kThreads, sizeof(HopperShared<Kv>)}, arguments);
  });
}

}  // namespace dunlin::cuda
