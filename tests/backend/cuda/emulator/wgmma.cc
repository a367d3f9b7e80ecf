#include "backend/cuda/emulator/block.h"
#include "backend/cuda/emulator/fragments.h"
#include "backend/cuda/emulator/machine.h"

// Each warp does its 16 rows when it waits for them. A piece of a tile that changed since the start counts as poison.
namespace dunlin::cuda {
namespace emulator {
namespace {

constexpr int kWarpRows = 16;
constexpr int kRegistersPerMultiprocessor = 64 << 10;

struct Descriptor {
  Descriptor(uint64_t bits, Site site)
      : start((bits & 0x3FFF) << 4), leading((bits >> 16 & 0x3FFF) << 4), stride((bits >> 32 & 0x3FFF) << 4) {
    if ((bits & ~uint64_t{0x3FFF3FFF3FFF}) != uint64_t{1} << 62) {
      Block::current().fault(site, "{:#x} does not describe a tile with the 128-byte swizzle", bits);
    }
  }

  uint32_t start, leading, stride;
};

// Ordinary stores cannot be watched. But a piece that no copy wrote needs a fence since it last held something else.
void require_proxy_fence(Block& block, uint32_t offset, const Piece& piece, Site site) {
  SeenPiece& seen = block.seen_by_wgmma[offset / sizeof(Piece)];
  const bool is_unfenced =
      block.proxy_fences == block.proxy_fences_at_start || (seen.at_fence == block.proxy_fences && seen.value != piece);
  if (is_unfenced && piece[0] != kPoison && std::memcmp(&piece, &block.in_flight[offset], sizeof(Piece)) != 0) {
    block.fault(site, "wgmma reads shared offset {}, which was stored with no fence_async_proxy() since", offset);
  }
  seen = {piece, block.proxy_fences};
}

// There are two pieces for each line; or, transposed, sixteen for each eight lines.
template <class Visit>
void visit_tile(uint64_t bits, bool transposed, int first_line, std::vector<Piece>& pieces, Site site, Visit visit) {
  const Descriptor tile(bits, site);
  for (int i = 0; i < std::ssize(pieces); ++i) {
    uint32_t address = tile.start;
    if (transposed) {
      const int k = i % 16;
      const int n = i / 16 * 8;
      address += n / 64 * tile.leading + n % 64 * 2 + k / 8 * tile.stride + k % 8 * 128;
    } else {
      const int line = first_line + i / 2;
      address += line / 8 * tile.stride + line % 8 * 128 + i % 2 * 16;
    }
    address ^= (address >> 7 & 7) << 4;
    visit(pieces[i], running.shared + (static_cast<ptrdiff_t>(address) - kSharedBase));
  }
}

// Calls visit(kept piece, its place in shared memory).
template <class Visit>
void visit_tiles(Wgmma& product, Visit visit) {
  const WgmmaForm& form = product.form;
  const int first_row = running.thread / kWarpSize % 4 * kWarpRows;
  if (form.a_tile != 0) visit_tile(form.a_tile, false, first_row, product.a_tile, product.site, visit);
  visit_tile(form.b_tile, form.transposed_b, 0, product.b_tile, product.site, visit);
}

void transpose_groups(std::vector<Piece>& pieces) {
  for (Piece* group = pieces.data(); group != pieces.data() + pieces.size(); group += 16) {
    std::array<Piece, 16> by_k;
    std::copy_n(group, by_k.size(), by_k.begin());
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; n < 8; ++n) group[2 * n + k / 8][k % 8] = by_k[k][n];
    }
  }
}

void execute(Wgmma& product) {
  const WgmmaForm& form = product.form;
  visit_tiles(product, [](Piece& kept, const uint8_t* place) {
    if (std::memcmp(&kept, place, sizeof(Piece)) != 0) kept.fill(kPoison);
  });
  if (form.transposed_b) transpose_groups(product.b_tile);
  const bool swaps = form.a_tile == 0 && makes(Mistake::kSwapFragmentWords, product.site);
  LeftTile a;
  std::array<Sums*, kWarpSize> c;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    WgmmaRegisters& registers = product.lanes[lane];
    if (registers.named_a != nullptr && *registers.named_a != registers.a) {
      Block::current().fault(product.site, "A's registers changed, or went out of scope, before wait_for_wgmma()");
    }
    if (swaps) std::swap(registers.a[1], registers.a[2]);
    put_a(a, lane, registers.a);
    c[lane] = registers.c;
  }
  if (form.a_tile != 0) std::memcpy(&a, product.a_tile.data(), sizeof(a));
  multiply_tiles(form.type, a, reinterpret_cast<const RightTile*>(product.b_tile.data()), form.width / 8, form.add, c);
}

// Runs `step` once for the warp.
void join(WarpStep step, void* operands, Site site) {
  Block& block = Block::current();
  if (!has_wgmma()) block.fault(site, "sm_{} has no warpgroup instructions", architecture());
  if ((running.thread | (kWarpgroupSize - 1)) >= block_threads()) block.fault(site, "the warpgroup is not whole");
  block.join_warp(step, operands, site);
}

struct Operands {
  const WgmmaForm& form;
  const WgmmaRegisters& registers;
};

void issue(void* const* operands) {
  Block& block = Block::current();
  Warp& warp = block.warp();
  if (!warp.wgmma_begun) block.fault(warp.site, "wgmma without begin_wgmma()");
  Wgmma& product = warp.wgmmas.emplace_back(static_cast<Operands*>(operands[0])->form, warp.site);
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto& given = *static_cast<Operands*>(operands[lane]);
    if (given.form != product.form) block.fault(warp.site, "the lanes give wgmma different descriptors or flags");
    product.lanes[lane] = given.registers;
  }
  product.b_tile.resize(size_t{2} * product.form.width);
  if (product.form.a_tile != 0) product.a_tile.resize(size_t{2} * kWarpRows);
  visit_tiles(product, [&](Piece& kept, const uint8_t* place) {
    const uint32_t offset = block.shared_offset(place, sizeof(Piece), sizeof(Piece), warp.site);
    std::memcpy(&kept, place, sizeof(Piece));
    require_proxy_fence(block, offset, kept, warp.site);
  });
}

}  // namespace

void wgmma(const WgmmaForm& form, const WgmmaRegisters& registers, Site site) {
  Operands operands{form, registers};
  join(issue, &operands, site);
}

void wait_for_wgmma(int pending, Site site) {
  if (makes(Mistake::kDropWgmmaWait, site)) return;
  const auto step = [](void* const* operands) {
    Warp& warp = Block::current().warp();
    const size_t due = warp.wgmma_groups.due(*static_cast<int*>(operands[0]));
    for (; warp.wgmma_groups.ended < due; ++warp.wgmma_groups.ended) {
      execute(warp.wgmmas.front());
      warp.wgmmas.pop_front();
    }
  };
  join(step, &pending, site);
}

void set_registers(int count, Site site) {
  Block& block = Block::current();
  join([](void* const*) {}, nullptr, site);
  if (count < 24 || count > 256 || count % 8 != 0) block.fault(site, "a thread cannot have {} registers", count);
  block.warp().registers = count;
  int total = 0;
  for (const Warp& warp : block.warps()) total += warp.registers * kWarpSize;
  // Only what the block was given at its start can change hands.
  const int given = kRegistersPerMultiprocessor / block_threads() / 8 * 8 * block_threads();
  if (total > given) block.fault(site, "the block's warps claim {} of at most {} registers", total, given);
}

}  // namespace emulator

using emulator::Block;

void begin_wgmma(Site site) {
  emulator::join([](void* const*) { Block::current().warp().wgmma_begun = true; }, nullptr, site);
}

void commit_wgmma(Site site) {
  const auto step = [](void* const*) {
    emulator::Warp& warp = Block::current().warp();
    warp.wgmma_groups.ends.push_back(warp.wgmma_groups.ended + warp.wgmmas.size());
  };
  emulator::join(step, nullptr, site);
}

}  // namespace dunlin::cuda
