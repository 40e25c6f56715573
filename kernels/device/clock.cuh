// Time: deadlines, and the marks that make a timeline.
#pragma once
#include "device/platform.cuh"

namespace wb {

// The emulator's clock is virtual.
WB_VERB u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

namespace detail {

WB_VERB bool is_time_to_check_deadline(u32 polls) { return polls % 256 == 0; }

WB_VERB bool has_passed(u64 since, u64 duration) { return nanoseconds() - since >= duration; }

WB_VERB void hold_back(u64 duration) {
  if (__builtin_expect(duration == 0, true)) return;
  for (const u64 since = nanoseconds(); !has_passed(since, duration);) __nanosleep(1000);
}

#ifdef WB_TIMELINE

// A block's marks (workbench/runtime/groups/timeline.py). When they run out, the last is
// overwritten.
constexpr int MARKS = 128;
struct Mark {
  u64 name, time;
};
struct Pen {
  Mark* marks;
  int used;
};

WB_VERB Pen& pen() {
  __shared__ Pen of_block;
  return of_block;
}

WB_VERB void mark(u32 name) {
  Pen& held = pen();
  held.marks[min(held.used++, MARKS - 1)] = {name, nanoseconds()};
}

#endif

}  // namespace detail

// Starts a phase of this block's timeline, as its thread 0 sees it. `name` is a string literal.
// Outside `world.timeline()` this compiles to nothing.
template <int LENGTH>
WB_VERB void phase(const char (&name)[LENGTH]) {
#ifdef WB_TIMELINE
  if (threadIdx.x != 0) return;
  u32 hash = 2166136261u;  // FNV-1a; the host hashes the source's literals alike
#pragma unroll
  for (int i = 0; i < LENGTH - 1; ++i) hash = (hash ^ uint8_t(name[i])) * 16777619u;
  detail::mark(hash);
#endif
}

}  // namespace wb
