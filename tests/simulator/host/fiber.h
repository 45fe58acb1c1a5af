// A thread of control with its own stack, switched to without a system call.
#pragma once

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdlib>

class Fiber {
 public:
  // For the thread that already runs.
  Fiber() = default;

  // The first switch to this fiber calls `body`, which must never return.
  explicit Fiber(void (*body)()) : body_(body) {
    stack_ = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stack_ == MAP_FAILED) std::abort();
  }

  Fiber(const Fiber&) = delete;
  ~Fiber() {
    if (stack_) munmap(stack_, kStackBytes);
  }

  // Call this on the running fiber.
  __attribute__((noinline)) void switch_to(Fiber& next) {
    if (__builtin_setjmp(registers_) == 0) next.resume();
  }

 private:
  static constexpr size_t kStackBytes = 128 << 10;

  __attribute__((noinline)) void resume() {
    if (!body_) __builtin_longjmp(registers_, 1);
    // Only the start needs a context, whose switches are slow.
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = stack_, .ss_flags = 0, .ss_size = kStackBytes};
    context.uc_link = nullptr;
    makecontext(&context, body_, 0);
    body_ = nullptr;
    setcontext(&context);
  }

  void (*body_)() = nullptr;
  void* stack_ = nullptr;
  void* registers_[5];
};
