// Stacks, and switching between them. A fiber starts through ucontext and from then on switches by
// _setjmp, which makes no system call.
#pragma once
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdint>
#include <vector>

namespace emulator {

class Fiber {
 public:
  static constexpr size_t STACK_BYTES = 128 << 10;

  // A fiber that will run `body`, or null when memory has run out.
  static Fiber* take(void (*body)()) {
    Fiber* fiber = idle().empty() ? nullptr : idle().back();
    if (fiber) {
      idle().pop_back();
    } else {
      void* stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (stack == MAP_FAILED) return nullptr;
      fiber = new Fiber(stack);
    }
    fiber->body = body;
    return fiber;
  }

  // A finished fiber waits in its loop for the next body. One that was abandoned cannot be reused.
  void give_back() {
    if (!body && idle().size() < 8192) return idle().push_back(this);
    munmap(stack, STACK_BYTES);
    delete this;
  }

  bool finished() const { return body == nullptr; }
  bool holds(uint64_t address) const { return address - uint64_t(stack) < STACK_BYTES; }

  // From the scheduler; returns when the fiber suspends or finishes.
  __attribute__((noinline)) void resume() {
    running = this;
    if (_setjmp(scheduler)) return;
    if (started) _longjmp(saved, 1);
    started = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {};
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = STACK_BYTES;
    context.uc_link = nullptr;
    makecontext(&context, loop, 0);
    setcontext(&context);
  }

  __attribute__((noinline)) static void suspend() {
    if (!_setjmp(running->saved)) _longjmp(scheduler, 1);
  }

 private:
  explicit Fiber(void* stack) : stack(stack) {}

  static void loop() {
    for (Fiber* self = running;; suspend()) {
      self->body();
      self->body = nullptr;
    }
  }

  static std::vector<Fiber*>& idle() {
    static std::vector<Fiber*> fibers;
    return fibers;
  }

  void* stack;
  void (*body)() = nullptr;
  bool started = false;
  jmp_buf saved;
  static inline jmp_buf scheduler;
  static inline Fiber* running;
};

}  // namespace emulator
