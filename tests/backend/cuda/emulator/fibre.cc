#include "backend/cuda/emulator/fibre.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>

// swapcontext() makes a system call, and a warp's every shuffle takes 31 switches.
#if defined(__x86_64__)
asm(R"(
  .pushsection .text
  .globl dunlin_switch_stacks
  .hidden dunlin_switch_stacks
  .type dunlin_switch_stacks, @function
  .p2align 6
dunlin_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
constexpr int kFrameWords = 8;  // six registers, where to resume, and a null caller for the entry
constexpr int kResumeWord = 6;
#elif defined(__aarch64__)
asm(R"(
  .pushsection .text
  .globl dunlin_switch_stacks
  .hidden dunlin_switch_stacks
  .type dunlin_switch_stacks, %function
  .p2align 6
dunlin_switch_stacks:
  stp x29, x30, [sp, -160]!
  stp x19, x20, [sp, 16]; stp x21, x22, [sp, 32]; stp x23, x24, [sp, 48]; stp x25, x26, [sp, 64]; stp x27, x28, [sp, 80]
  stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, 16]; ldp x21, x22, [sp, 32]; ldp x23, x24, [sp, 48]; ldp x25, x26, [sp, 64]; ldp x27, x28, [sp, 80]
  ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
  ldp x29, x30, [sp], 160
  ret
  .popsection
)");
constexpr int kFrameWords = 20;
constexpr int kResumeWord = 1;
#else
#error "The GPU emulator needs x86-64 or aarch64."
#endif

namespace dunlin::cuda::emulator {

void Fibre::restart(std::span<std::byte> stack, void (*entry)()) {
  std::byte* top = stack.data() + stack.size();
#ifdef __SANITIZE_ADDRESS__
  // The frames of the last run never returned.
  if (stack_pointer_ != nullptr) {
    ASAN_UNPOISON_MEMORY_REGION(stack_pointer_, top - static_cast<std::byte*>(stack_pointer_));
  }
  bottom_ = stack.data();
  stack_bytes_ = stack.size();
#endif
  void** frame = reinterpret_cast<void**>(top) - kFrameWords;
  std::fill_n(frame, kFrameWords, nullptr);
  frame[kResumeWord] = reinterpret_cast<void*>(entry);
  stack_pointer_ = static_cast<void*>(frame);
}

#ifdef __SANITIZE_ADDRESS__
static Fibre* previous = nullptr;

void Fibre::switch_to(Fibre& next) {
  previous = this;
  __sanitizer_start_switch_fiber(&fake_stack_, next.bottom_, next.stack_bytes_);
  dunlin_switch_stacks(&stack_pointer_, next.stack_pointer_);
  entered();
}

void Fibre::entered() { __sanitizer_finish_switch_fiber(fake_stack_, &previous->bottom_, &previous->stack_bytes_); }
#endif

}  // namespace dunlin::cuda::emulator
