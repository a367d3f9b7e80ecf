#pragma once

#include <cstddef>
#include <span>

namespace dunlin::cuda::emulator {

extern "C" void dunlin_switch_stacks(void** save, void* load);

// A context that shares its host thread with others. A new one stands for the caller's own stack.
class Fibre {
 public:
  // The next switch to this fibre calls `entry`, which must call entered() first, and never return.
  void restart(std::span<std::byte> stack, void (*entry)());

#ifdef __SANITIZE_ADDRESS__
  void switch_to(Fibre& next);
  void entered();
#else
  void switch_to(Fibre& next) { dunlin_switch_stacks(&stack_pointer_, next.stack_pointer_); }
  void entered() {}
#endif

 private:
  void* stack_pointer_ = nullptr;
#ifdef __SANITIZE_ADDRESS__
  const void* bottom_ = nullptr;
  size_t stack_bytes_ = 0;
  void* fake_stack_ = nullptr;
#endif
};

}  // namespace dunlin::cuda::emulator
