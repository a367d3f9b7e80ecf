#include "backend/cuda/products/routing.h"

#include "backend/cuda/warp.cuh"

namespace dunlin::cuda {
namespace {

constexpr int kChoiceThreads = 128;
constexpr int kExpertsPerLane = kMaxExperts / kWarpSize;

// The bias only chooses; ties go to the lower expert. Lane r ends up with rank r.
DUNLIN_DEVICE void choose_for_row(const ChoiceJob& job, const std::array<float, kExpertsPerLane>& bias,
                                  const float* terms, int row) {
  const int lane = lane_index();
  const int term_stride = job.terms.first.cols / kRouterTerms;
  std::array<float, kExpertsPerLane> scores{};
  std::array<uint32_t, kExpertsPerLane> keys{};
  bool any_nan = false;
  DUNLIN_UNROLL
  for (int i = 0; i < kExpertsPerLane; ++i) {
    const int expert = i * kWarpSize + lane;
    if (expert >= job.experts) continue;
    scores[i] = 1 / (1 + expf(-(terms[expert] + (terms[expert + term_stride] + terms[expert + 2 * term_stride]))));
    keys[i] = std::max(ordered_key(scores[i] + bias[i]), 1U);
    any_nan |= std::isnan(scores[i]);
  }

  float total = ballot(any_nan) != 0 ? NAN : 0;
  int own_expert = 0;
  float own_score = 0;
  for (int rank = 0; rank < job.chosen.cols; ++rank) {
    uint32_t key = 0;
    int best = 0;
    float score = 0;
    DUNLIN_UNROLL
    for (int i = 0; i < kExpertsPerLane; ++i) {
      if (keys[i] <= key) continue;
      key = keys[i];
      best = i * kWarpSize + lane;
      score = scores[i];
    }
    const int winner = warp_min(key == warp_max(key) ? best : kMaxExperts);
    score = shuffle(score, winner % kWarpSize);
    total += score;
    DUNLIN_UNROLL
    for (int i = 0; i < kExpertsPerLane; ++i) keys[i] = i * kWarpSize + lane == winner ? 0 : keys[i];
    if (lane == rank) {
      own_expert = winner;
      own_score = score;
    }
  }
  if (lane < job.chosen.cols) {
    job.chosen.row(row)[lane] = own_expert;
    job.weights.row(row)[lane] = job.scale * (own_score / total);
  }
}

// A block takes one row.
DUNLIN_KERNEL(kChoiceThreads, 1) choose_kernel(const ChoiceJob job) {
  let_next_kernel_start();
  std::array<float, kExpertsPerLane> bias{};
  DUNLIN_UNROLL
  for (int i = 0; i < kExpertsPerLane; ++i) {
    if (const int expert = i * kWarpSize + lane_index(); expert < job.experts) bias[i] = job.bias[expert];
  }
  wait_for_earlier_kernels();
  for (int col = 4 * thread_index(); col < job.terms.first.cols; col += 4 * kChoiceThreads) {
    shared_memory<float4>()[col / 4] = sum_planes(job.terms, block_index().x, col);
  }
  sync_block();
  if (warp_index() == 0) choose_for_row(job, bias, shared_memory<float>(), block_index().x);
}

constexpr int kMostSortThreads = 1024;

struct SortCounts {
  std::array<int, kMaxExperts> next_visit;
  std::array<int, kMaxExperts / kWarpSize> warp_visits, warp_tiles;
};

// One block, in which thread e speaks for expert e.
DUNLIN_KERNEL(kMostSortThreads, 1) sort_kernel(const SortJob job) {
  let_next_kernel_start();
  SortCounts& counts = *shared_memory<SortCounts>();
  const int expert = thread_index();
  const PackedMlp weights = expert < job.experts ? job.directory[expert] : PackedMlp{};
  if (expert < kMaxExperts) counts.next_visit[expert] = 0;
  const int pairs = job.rows * job.chosen.cols;
  // Negative for padding.
  const auto read_visit = [&](int pair, Visit& visit) {
    visit.row = pair / job.chosen.cols;
    visit.rank = pair % job.chosen.cols;
    visit.weight = job.weights.row(visit.row)[visit.rank];
    const int chosen = job.chosen.row(visit.row)[visit.rank];
    return job.places[visit.row].slot == kNoSlot ? -1 : chosen;
  };
  sync_block();
  wait_for_earlier_kernels();

  // A decode step has at most one pair for each thread, which is then read only once.
  Visit first_visit;
  const int first_chosen = thread_index() < pairs ? read_visit(thread_index(), first_visit) : -1;
  const auto for_each_visit = [&](const auto& act) {
    if (first_chosen >= 0) act(first_chosen, first_visit);
    for (int pair = thread_index() + block_threads(); pair < pairs; pair += block_threads()) {
      Visit visit;
      if (const int chosen = read_visit(pair, visit); chosen >= 0) act(chosen, visit);
    }
  };
  for_each_visit([&](int chosen, const Visit&) { atomic_add(&counts.next_visit[chosen], 1); });
  sync_block();

  const int warp = warp_index();
  const int visits = expert < kMaxExperts ? counts.next_visit[expert] : 0;
  const int tiles = divide_up(visits, most_tokens(job.kernel));
  int first = running_sum(visits) - visits;
  int first_tile = running_sum(tiles) - tiles;
  if (expert < kMaxExperts && lane_index() == kWarpSize - 1) {
    counts.warp_visits[warp] = first + visits;
    counts.warp_tiles[warp] = first_tile + tiles;
  }
  sync_block();
  if (expert < kMaxExperts) {
    for (int lower = 0; lower < warp; ++lower) {
      first += counts.warp_visits[lower];
      first_tile += counts.warp_tiles[lower];
    }
    counts.next_visit[expert] = first;
    if (expert == kMaxExperts - 1) *job.tile_count = first_tile + tiles;
    // As even as whole multiples allow: a thin tile decodes as many weights as a full one.
    for (int tile = 0, left = visits; tile < tiles; ++tile) {
      const int count = std::min(left, round_up(divide_up(left, tiles - tile), token_multiple(job.kernel)));
      job.tiles[first_tile + tile] = {first + visits - left, count, tiles == 1 ? 1 : 0, weights};
      left -= count;
    }
  }
  sync_block();
  for_each_visit(
      [&](int chosen, const Visit& visit) { job.visits[atomic_add(&counts.next_visit[chosen], 1)] = visit; });
}

}  // namespace

void choose_experts(Stream& stream, int rows, const ChoiceJob& job) {
  launch(stream, choose_kernel, {{rows}, kChoiceThreads, job.terms.first.cols * static_cast<int>(sizeof(float))}, job);
}

void sort_visits(Stream& stream, const SortJob& job) {
  const int threads = job.rows * job.chosen.cols <= kMaxExperts ? kMaxExperts : kMostSortThreads;
  launch(stream, sort_kernel, {{1}, threads, sizeof(SortCounts)}, job);
}

}  // namespace dunlin::cuda
