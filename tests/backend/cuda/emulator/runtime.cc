#include "backend/cuda/runtime.h"

#include <chrono>
#include <cstdio>
#include <deque>
#include <mutex>
#include <optional>
#include <set>
#include <variant>

#include "backend/cuda/emulator/kernels.h"
#include "backend/cuda/emulator/machine.h"
#include "backend/cuda/emulator/memory.h"
#include "base/error.h"
#include "base/numbers.h"

// A stream only queues its work. It runs on the thread that waits for it, and no further than the wait demands.
namespace dunlin::cuda {
namespace {

using emulator::Launch;
using emulator::machine;
using emulator::Presence;
using emulator::Space;
using Clock = std::chrono::steady_clock;

using Work = std::shared_ptr<const std::variant<Launch, std::function<void()>>>;

// Copies from ordinary memory are staged, up to this much.
constexpr size_t kMaxStagedBytes = 64 << 20;

struct Queue;

struct Device {
  std::recursive_mutex mutex;
  std::set<Queue*> queues;
};

Device& device() {
  static auto& only = *new Device;  // streams may end after static objects
  return only;
}

thread_local bool capturing_here = false;

void refuse_during_capture(std::string_view doing) {
  if (capturing_here) fail("CUDA failed while {}: operation not permitted when stream is capturing", doing);
}

struct Queue {
  Queue() {
    const std::lock_guard lock(device().mutex);
    device().queues.insert(this);
  }

  ~Queue() {
    const std::lock_guard lock(device().mutex);
    run_until(queued());
    if (!failure.empty() && !reported) std::fprintf(stderr, "Nothing waited for this failure: %s\n", failure.c_str());
    device().queues.erase(this);
  }

  uint64_t queued() const { return done + waiting.size(); }

  template <class Item>
  void add(Item item) {
    const std::lock_guard lock(device().mutex);
    after_kernel = std::is_same_v<Item, Launch>;
    (captured ? *captured : waiting).push_back(std::make_shared<Work::element_type>(std::move(item)));
  }

  // As on a GPU, a failure stops all later work, and is reported by every later wait.
  void run_until(uint64_t end) {
    if (done >= end) return;
    const emulator::DeviceAccess access;
    while (done < end) {
      std::vector<const Launch*> launches;
      while (done + launches.size() < end && std::holds_alternative<Launch>(*waiting[launches.size()])) {
        launches.push_back(std::get_if<Launch>(waiting[launches.size()].get()));
      }
      try {
        if (failure.empty() && launches.empty()) std::get<std::function<void()>> (*waiting.front())();
        if (failure.empty() && !launches.empty()) emulator::run_kernels(launches, random_bits(machine().seed, done));
      } catch (const std::exception& error) {
        failure = error.what();
      }
      const auto count = std::max<ptrdiff_t>(std::ssize(launches), 1);
      waiting.erase(waiting.begin(), waiting.begin() + count);
      done += count;
    }
    if (waiting.empty()) staged_bytes = 0;
  }

  void wait_until(std::optional<uint64_t> end = {}) {
    refuse_during_capture("waiting");
    const std::lock_guard lock(device().mutex);
    run_until(end.value_or(queued()));
    reported = !failure.empty();
    if (reported) fail("CUDA failed while running kernels: {}", failure);
  }

  std::deque<Work> waiting;
  std::optional<std::deque<Work>> captured;
  uint64_t done = 0;
  size_t staged_bytes = 0;
  bool after_kernel = false;
  std::string failure;
  bool reported = false;
};

struct Mark {
  std::weak_ptr<Queue> queue;
  uint64_t position = 0;
  std::shared_ptr<std::optional<Clock::time_point>> time;
};

Mark& mark_of(const Event& event) { return *static_cast<Mark*>(event.handle.get()); }

// The end of an allocation waits for the whole device.
std::shared_ptr<void> owned(Space space, size_t bytes) {
  refuse_during_capture("allocating");
  use_device(0);
  return {emulator::allocate(space, bytes), [](void* place) {
            const std::lock_guard lock(device().mutex);
            for (Queue* queue : device().queues) queue->run_until(queue->queued());
            emulator::release(place);
          }};
}

Space space_of(const void* place, size_t bytes) {
  const emulator::Extent extent = emulator::extent_of(place);
  if (place == nullptr || (extent.space != Space::kOrdinary && !extent.holds(place, bytes))) {
    fail("CUDA failed while copying: {} bytes at {} leave their allocation", bytes, place);
  }
  return extent.space;
}

}  // namespace

std::vector<int> compiled_architectures() { return {80, 89, 90, 100, 103, 120}; }

int driver_version() {
  if (machine().presence == Presence::kNoDriver) return 0;
  return machine().presence == Presence::kOldDriver ? 12040 : 13000;
}

int count_devices() {
  if (machine().presence == Presence::kUsable) return 1;
  fail("CUDA failed while looking for GPUs: {}",
       machine().presence == Presence::kNoGpu
           ? "no CUDA-capable device is detected (cudaErrorNoDevice)"
           : "CUDA driver version is insufficient for CUDA runtime version (cudaErrorInsufficientDriver)");
}

Chip describe_device(int device) {
  use_device(device);
  return machine().chip();
}

void use_device(int device) {
  if (device < 0 || device >= count_devices()) {
    fail("CUDA failed while opening a GPU: invalid device ordinal (cudaErrorInvalidDevice)");
  }
}

uint64_t free_device_bytes() { return machine().memory_bytes - emulator::device_bytes_in_use(); }

std::shared_ptr<void> allocate_on_device(size_t bytes) { return owned(Space::kDevice, bytes); }
std::shared_ptr<void> allocate_pinned(size_t bytes) { return owned(Space::kPinned, bytes); }

Event::Event() : handle(std::make_shared<Mark>()) {}

void Event::wait() const {
  if (const auto queue = mark_of(*this).queue.lock()) queue->wait_until(mark_of(*this).position);
}

float Event::milliseconds_since(const Event& earlier) const {
  const std::lock_guard lock(device().mutex);
  const auto time_of = [](const Event& event) {
    const auto& time = mark_of(event).time;
    if (!time || !*time) fail("CUDA failed while timing: device not ready (cudaErrorNotReady)");
    return **time;
  };
  return std::chrono::duration<float, std::milli>(time_of(*this) - time_of(earlier)).count();
}

struct Stream::State : Queue {};

Stream::Stream() : state_(std::make_shared<State>()) { use_device(0); }

void Stream::copy(void* to, const void* from, size_t bytes) {
  separate();
  if (bytes == 0) return;
  const bool from_ordinary = space_of(from, bytes) == Space::kOrdinary;
  const bool to_ordinary = space_of(to, bytes) == Space::kOrdinary;
  if (from_ordinary || to_ordinary) refuse_during_capture("copying ordinary memory");
  const std::lock_guard lock(device().mutex);
  if (from_ordinary) state_->staged_bytes += bytes;
  if (to_ordinary || state_->staged_bytes > kMaxStagedBytes) {
    const emulator::DeviceAccess access;
    wait();
    std::memcpy(to, from, bytes);
  } else if (from_ordinary) {
    state_->add([to, staged = std::string(static_cast<const char*>(from), bytes)] {
      staged.copy(static_cast<char*>(to), staged.size());
    });
  } else {
    state_->add([=] { std::memcpy(to, from, bytes); });
  }
}

void Stream::fill(void* to, uint8_t byte, size_t bytes) {
  separate();
  if (bytes == 0) return;
  if (space_of(to, bytes) == Space::kOrdinary) fail("CUDA failed while filling memory: {} is not allocated", to);
  state_->add([=] { std::memset(to, byte, bytes); });
}

void Stream::launch(const void* kernel, const LaunchShape& shape, const void* arguments) {
  const auto& described = *static_cast<const emulator::Kernel*>(kernel);
  const auto* bytes = static_cast<const std::byte*>(arguments);
  Launch launch{described,
                shape,
                {bytes, bytes + described.argument_bytes},
                state_->after_kernel && machine().architecture >= 90};
  emulator::check_launch(launch);
  state_->add(std::move(launch));
}

void Stream::separate() { state_->after_kernel = false; }

void Stream::mark(Event& event) {
  refuse_during_capture("recording an event");
  const std::lock_guard lock(device().mutex);
  const auto time = std::make_shared<std::optional<Clock::time_point>>();
  state_->add([time] { *time = Clock::now(); });
  mark_of(event) = {state_, state_->queued(), time};
}

void Stream::wait() {
  separate();
  state_->wait_until();
}

Graph Stream::capture(const std::function<void()>& work) {
  refuse_during_capture("capturing a graph");
  separate();
  state_->captured.emplace();
  capturing_here = true;
  const std::shared_ptr<void> end_capture(nullptr, [this](void*) {
    capturing_here = false;
    state_->captured.reset();
    separate();
  });
  work();
  return {std::make_shared<std::deque<Work>>(std::move(*state_->captured))};
}

void Stream::replay(const Graph& graph) {
  refuse_during_capture("replaying a graph");
  if (!graph.handle) fail("CUDA failed while replaying a graph: invalid argument (cudaErrorInvalidValue)");
  separate();
  const std::lock_guard lock(device().mutex);
  std::ranges::copy(*static_cast<std::deque<Work>*>(graph.handle.get()), std::back_inserter(state_->waiting));
}

void* Stream::handle() {
  separate();
  return this;
}

}  // namespace dunlin::cuda
