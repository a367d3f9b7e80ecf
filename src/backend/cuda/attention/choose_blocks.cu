#include "backend/cuda/attention/choose_blocks.cuh"

namespace dunlin::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

DUNLIN_KERNEL(kThreads, 8) choose_blocks_kernel(const Selection selection) {
  let_next_kernel_start();
  const int warp = warp_index();
  const int query = block_index().x * kWarps + warp;
  const int row = selection.first_row + query / selection.heads();
  if (row >= selection.end_row) return wait_for_earlier_kernels();
  const RowPlace place = selection.step.places[row];
  wait_for_earlier_kernels();

  for (int entry = lane_index(); entry < selection.rule.top_blocks; entry += kWarpSize) {
    const int block = entry_without_scores(selection, place, entry);
    if (block != kOpenPlace) selection.list_of(query)[entry] = block;
  }
  const int contestants = selection.contestants(place.position);
  if (contestants > 0) choose_by_scores(selection, query, contestants, shared_memory<ChoiceMemory>()[warp]);
}

}  // namespace

void choose_blocks(Stream& stream, const Selection& selection) {
  const Grid grid{divide_up(selection.first_query(selection.end_row), kWarps)};
  launch(stream, choose_blocks_kernel, {grid, kThreads, kWarps * sizeof(ChoiceMemory)}, selection);
}

}  // namespace dunlin::cuda
