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
constexpr int kFirstQueryBarrier = 1;
constexpr int kFirstTurnBarrier = kFirstQueryBarrier + kGroups;
constexpr int kLoaderBarrier = kFirstTurnBarrier + kGroups;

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
  unsigned filling = 0;
  DUNLIN_NO_UNROLL
  for (int block = job.first_block; block < job.end_block; ++block) {
    const bool more = block + 1 < job.end_block;
    const uint8_t* next_keys = job.keys(more ? block + 1 : block);
    DUNLIN_NO_UNROLL
    for (int part = 0; part < 2; ++part, ++filling) {
      Tile<Kv>& tile = shared.ring[filling % kSlots];
      const int tokens = job.tokens_from(block);
      wait_for_phase(shared.emptied[filling % kSlots], (filling / kSlots + 1) % 2);
      if constexpr (Kv::kFp8) {
        wait_for_phase(shared.landed[part], filling / kRawSlots % 2);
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
      if (leader) arrive(shared.filled[filling % kSlots]);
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
  sync_threads(kFirstQueryBarrier + group, kWarpgroupSize);
}

template <class Kv>
DUNLIN_DEVICE void multiply(HopperShared<Kv>& shared, const HopperJob<Kv>& job, const DenseArguments& arguments,
                            int group) {
  load_queries(shared.queries[group], job, group);
  const uint64_t queries = swizzled_tile(shared.queries[group].bytes);
  const auto release = [&](unsigned filling) {
    sync_warp();
    if (lane_index() == 0) arrive(shared.emptied[filling % kSlots]);
  };
  // The groups start their scores in turn, which keeps their softmaxes apart.
  const bool in_turn = job.pairs > (kGroups - 1) * kGroupPairs;
  const int next = (group + 1) % kGroups;
  const auto pass_turn = [&] { arrive_threads(kFirstTurnBarrier + next, 2 * kWarpgroupSize); };
  if (in_turn && next == 0) pass_turn();
  Softmax softmax;
  Sums sums[Kv::kDim / 8] = {};
  unsigned filling = 0;
  DUNLIN_NO_UNROLL
  for (int block = job.first_block; block < job.end_block; ++block, filling += 2) {
    Sums scores[kScoreTiles];
    const uint64_t keys = swizzled_tile(shared.ring[filling % kSlots].bytes);
    wait_for_phase(shared.filled[filling % kSlots], filling / kSlots % 2);
    if (in_turn) sync_threads(kFirstTurnBarrier + group, 2 * kWarpgroupSize);
    begin_wgmma();
    DUNLIN_UNROLL
    for (int step = 0; step < Kv::kDim / 16; ++step) {
      wgmma<kPageTokens, Kv::kHalf>(scores, queries + Tile<Kv, kGroupPairs>::descriptor_step(step),
                                    keys + Tile<Kv>::descriptor_step(step), step > 0);
    }
    commit_wgmma();
    if (in_turn && (next > 0 || block + 1 < job.end_block)) pass_turn();
    wait_for_wgmma<0>();
    pin_all(scores);
    release(filling);

    job.mask(scores, block);
    Fragment weights[kScoreTiles / 2];
    softmax.weigh<Kv>(scores, arguments.call.score_scale, weights);
    softmax.rescale(sums);
    wait_for_phase(shared.filled[(filling + 1) % kSlots], filling / kSlots % 2);
    add_tile<Kv, true>(sums, weights, shared.ring[(filling + 1) % kSlots]);
    release(filling + 1);
  }
  job.write(sums, softmax, arguments.parts);
}

template <class Kv>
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
    if (group < groups) multiply(shared, job, arguments, group);
  }
}

}  // namespace

void attend_densely_on_hopper(Stream& stream, const AttendCall& call, const Spans& spans, Parts parts) {
  const DenseArguments arguments{call, spans, parts};
  with_kv_type(call.cache, [&]<class Kv>(Kv) {
    launch(stream, attend_tile_on_hopper<Kv>, {{spans.jobs}, kThreads, sizeof(HopperShared<Kv>)}, arguments);
  });
}

}  // namespace dunlin::cuda
