#include "backend/cuda/products/weight_loader.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <optional>

#include "backend/cuda/products/pack_panels.h"
#include "base/error.h"

namespace dunlin::cuda {
namespace {

// Holds a panel of the widest matrix, and stays in a CPU's cache while it is filled.
constexpr size_t kLaneBytes = size_t{4} << 20;
// One is filled while the other travels.
constexpr int kLanesPerThread = 2;

// One piece on its way to the device.
struct Lane {
  Stream stream;
  std::shared_ptr<void> pinned = allocate_pinned(kLaneBytes);
  uint8_t* staging = nullptr;

  uint8_t* host() const { return static_cast<uint8_t*>(pinned.get()); }
};

}  // namespace

struct WeightLoader::Lanes {
  // Gives `fill` the lane that has waited longest, once its last piece has arrived.
  template <class Fill>
  void send(const Fill& fill) {
    use_device(device);
    std::unique_lock lock(mutex);
    returned.wait(lock, [&] { return opened < count || !idle.empty(); });
    std::optional<Lane> lane;
    const int index = opened;
    if (opened < count && idle.size() < kLanesPerThread) {
      ++opened;
    } else {
      lane = std::move(idle.front());
      idle.pop_front();
    }
    lock.unlock();
    const auto give_back = [&] {
      lock.lock();
      if (lane) idle.push_back(std::move(*lane));
      returned.notify_one();
    };
    try {
      if (!lane) lane = Lane{.staging = staging + index * kLaneBytes};
      lane->stream.wait();
      fill(*lane);
    } catch (...) {
      give_back();
      throw;
    }
    give_back();
  }

  int device = 0;
  int count = 0;
  uint8_t* staging = nullptr;
  std::mutex mutex;
  std::condition_variable returned;
  int opened = 0;
  std::deque<Lane> idle;
};

WeightLoader::WeightLoader(int device, int threads, Arena& arena) : arena_(arena), lanes_(std::make_unique<Lanes>()) {
  lanes_->device = device;
  lanes_->count = kLanesPerThread * threads;
  lanes_->staging = arena.allocate<uint8_t>(device_bytes(threads));
}

WeightLoader::~WeightLoader() = default;

size_t WeightLoader::device_bytes(int threads) { return kLaneBytes * kLanesPerThread * threads; }

PackedMatrix WeightLoader::pack(std::span<const MatrixView> parts) {
  if (parts.size() > kMaxParts) throw std::logic_error("a matrix has too many parts");
  use_device(lanes_->device);
  PackedMatrix matrix{.cols = parts.front().cols,
                      .input_scale = std::ranges::max(parts, {}, &MatrixView::input_scale).input_scale};
  PackedPart* packed = matrix.parts.data();
  for (const MatrixView& part : parts) {
    const size_t code_bytes = code_bytes_per_row(part.format, part.cols);
    const size_t scale_bytes = scale_bytes_per_row(part.format, part.cols);
    const int piece_rows = static_cast<int>(kLaneBytes / (code_bytes + scale_bytes)) / kPanelRows * kPanelRows;
    if (piece_rows == 0) {
      fail("a {} matrix with {} columns is too wide for the GPU back end: run it with --device cpu",
           name_of(part.format), part.cols);
    }
    auto* panels = arena_.allocate<uint8_t>(packed_bytes(part.format, part.rows, part.cols));
    for (int first = 0; first < part.rows; first += piece_rows) {
      lanes_->send([&](Lane& lane) {
        MatrixView piece = part.slice_rows(first, std::min(piece_rows, part.rows - first));
        const size_t scales_start = piece.rows * code_bytes;
        std::copy_n(piece.codes, scales_start, lane.host());
        std::copy_n(piece.scales, piece.rows * scale_bytes, lane.host() + scales_start);
        lane.stream.copy(lane.staging, lane.host(), scales_start + piece.rows * scale_bytes);
        piece.codes = lane.staging;
        piece.scales = lane.staging + scales_start;
        pack_panels(lane.stream, piece, panels + packed_bytes(part.format, first, part.cols));
      });
    }
    *packed++ = {panels, part.format, part.rows};
    matrix.rows += part.rows;
  }
  return matrix;
}

void WeightLoader::upload(void* to, const void* from, size_t bytes) {
  for (size_t done = 0; done < bytes; done += kLaneBytes) {
    lanes_->send([&](Lane& lane) {
      const size_t piece = std::min(kLaneBytes, bytes - done);
      std::memcpy(lane.host(), static_cast<const uint8_t*>(from) + done, piece);
      lane.stream.copy(static_cast<uint8_t*>(to) + done, lane.host(), piece);
    });
  }
}

PackedMatrix WeightLoader::pack_router(std::span<const float> gate, int experts) {
  const int rows = router_rows(experts);
  const size_t cols = gate.size() / experts;
  std::vector<uint16_t> terms(rows * cols);
  for (size_t i = 0; i < gate.size(); ++i) {
    float rest = gate[i];
    for (size_t place = i; place < terms.size(); place += terms.size() / kRouterTerms) {
      terms[place] = float_to_bf16(rest);
      rest -= bf16_to_float(terms[place]);
    }
  }
  const MatrixView view{WeightFormat::kBf16, rows, static_cast<int>(cols), reinterpret_cast<uint8_t*>(terms.data())};
  return pack({&view, 1});
}

void WeightLoader::finish() {
  use_device(lanes_->device);
  const std::lock_guard lock(lanes_->mutex);
  for (Lane& lane : lanes_->idle) lane.stream.wait();
}

}  // namespace dunlin::cuda
