#pragma once

#include "backend/cuda/hardware/copies.cuh"
#include "backend/cuda/products/product_job.h"

// How a product is dealt to blocks: each takes every grid_size()-th item, the common ones first. Neighbouring items
// run at the same time, so they are ordered to share both tokens and weights in the L2 cache.
namespace dunlin::cuda {

// Tiles of tokens that pass over a common matrix together.
constexpr int kTilesTogether = 8;

struct Item {
  bool routed = false;
  int tile = 0;
  int block = 0;
  int split = 0;
  int first_token = 0;  // a row, or a visit
  int tokens = 0;
  int first_col_tile = 0;
  int col_tiles = 0;
  bool alone = false;  // no other item reads these weights
};

struct Panel {
  const uint8_t* start;
  WeightFormat format;
};

DUNLIN_DEVICE int common_items(const ProductJob& job) { return job.common_tiles * job.common.blocks * job.splits; }

// The tiles come from the kernel just before a gated product, so that one lets the next start only after its wait.
// The down product can then read them at once, but only past the L1 cache.
DUNLIN_DEVICE int count_items(const ProductJob& job) {
  return common_items(job) + (job.tiles == nullptr ? 0 : load_fresh(job.tile_count) * job.routed.blocks * job.splits);
}

DUNLIN_DEVICE uint4 load_tile_part(const ProductJob& job, int tile, int part) {
  return load_fresh(reinterpret_cast<const uint4*>(job.tiles + tile) + part);
}

// Returns false past the last item.
DUNLIN_DEVICE bool find_item(const ProductJob& job, int index, Item& item) {
  item.routed = index >= common_items(job);
  if (item.routed && job.tiles == nullptr) return false;
  if (item.routed) index -= common_items(job);
  const int blocks = item.routed ? job.routed.blocks : job.common.blocks;
  const int together = item.routed ? 1 : kTilesTogether;
  const int first_tile = index / (together * blocks * job.splits) * together;
  const int tiles = item.routed ? 1 : std::min(together, job.common_tiles - first_tile);
  index -= first_tile * blocks * job.splits;
  item.tile = first_tile + index % tiles;
  item.block = index / tiles % blocks;
  item.split = index / tiles / blocks;
  const int col_tiles = divide_up(item.routed ? job.routed.in.cols : job.common.in.cols, kTileCols);
  item.first_col_tile = col_tiles * item.split / job.splits;
  item.col_tiles = col_tiles * (item.split + 1) / job.splits - item.first_col_tile;
  if (!item.routed) {
    item.first_token = item.tile * job.tile_tokens;
    item.tokens = std::min(job.tile_tokens, job.rows - item.first_token);
    item.alone = job.common_tiles == 1;
    return true;
  }
  if (item.tile >= job.most_tiles) return false;
  if (job.gated) wait_for_earlier_kernels();
  const uint4 head = load_tile_part(job, item.tile, 0);
  item.first_token = head.x;
  item.tokens = shuffle(head.y, 0);  // tells the compiler that lanes agree
  item.alone = head.z != 0;
  return item.tile < load_fresh(job.tile_count);
}

// Panel `which` of an item. Past the end of a matrix it repeats the last, whose sums are then dropped.
DUNLIN_DEVICE Panel find_panel(const ProductJob& job, const Item& item, int which) {
  int panel = job.gated ? item.block * 2 + which / 2 : item.block * kItemPanels + which;
  PackedPart part;
  if (item.routed) {
    part = std::bit_cast<PackedPart>(load_tile_part(job, item.tile, job.gated ? 1 + which % 2 : 3));
  } else {
    int index = job.gated ? which % 2 : 0;
    DUNLIN_NO_UNROLL
    for (; index < job.last_part && panel * kPanelRows >= job.parts[index].rows; ++index) {
      panel -= job.parts[index].rows / kPanelRows;
    }
    part = job.parts[index];
  }
  panel = std::min(panel, (part.rows - 1) / kPanelRows);
  return {part.panels + panel * panel_bytes(part.format, item.routed ? job.routed.in.cols : job.common.in.cols),
          part.format};
}

}  // namespace dunlin::cuda
