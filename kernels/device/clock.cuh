// Time: deadlines, and the marks that make a timeline.
#pragma once
#include "device/platform.cuh"

namespace wb {

// On the emulator, steps of the scheduler.
WB_VERB u64 nanoseconds() {
#ifdef WB_EMULATED
  return wb_now();
#else
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
#endif
}

namespace detail {

// Comes between two polls; true when it is time to look at the deadline. The emulator sleeps until
// something that was polled changes, and says true once nothing can move.
WB_VERB bool pause(u32 polls, int peer, Site site) {
#ifdef WB_EMULATED
  return wb_pause(peer, site.file, site.line);
#else
  return polls % 256 == 0;
#endif
}

WB_VERB bool has_passed(u64 since, u64 duration) {
#ifdef WB_EMULATED
  return true;  // only asked once nothing can move
#else
  return nanoseconds() - since >= duration;
#endif
}

WB_VERB void hold_back(u64 duration) {
#ifndef WB_EMULATED  // there the scheduler holds the rank back
  if (duration == 0) return;
  for (const u64 since = nanoseconds(); !has_passed(since, duration);) __nanosleep(1000);
#endif
}

#ifdef WB_TIMELINE

// A block's marks (workbench/runtime/timeline.py). When they run out, the last is overwritten.
constexpr int MARKS = 128;
struct Mark {
  u64 name, time;
};
struct Pen {
  Mark* marks;
  int used;
};

WB_VERB Pen& pen() {
#ifdef WB_EMULATED
  static const char key = 0;
  return *static_cast<Pen*>(wb_shared(&key, sizeof(Pen)));
#else
  __shared__ Pen of_block;
  return of_block;
#endif
}

WB_UNWATCHED void mark(u32 name) {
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
