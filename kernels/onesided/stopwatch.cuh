// Times the rounds of a block's loop, as its thread 0 sees them (workbench/onesided/clocks.py).
//
// A block's clocks:  [nanoseconds at the start][at the end]  [round][cycles when issued, when done]
//
// Cycles are fine but have no unit, and nanoseconds are coarse, so the host scales one by the
// other.
#pragma once
#include "device/clock.cuh"

constexpr int MAX_ROUNDS = 1024;

// `issue` starts a round's work, and `complete` waits for it. The marks wait in shared memory, as a
// store to global memory would slow the next round's fence.
template <class Issue, class Complete>
WB_VERB void time_rounds(long* clocks, int rounds, Issue issue, Complete complete) {
  __shared__ wb::u64 marks[MAX_ROUNDS];
  const bool keeps_time = threadIdx.x == 0;
  const wb::u64 began = wb::nanoseconds();
  const wb::u32 zero = clock64();
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    issue();
    const wb::u32 issued = clock64();
    complete();
    const wb::u32 done = clock64();
    if (keeps_time) marks[round] = wb::u64(done - zero) << 32 | wb::u32(issued - zero);
  }
  if (!keeps_time || clocks == nullptr) return;
  const wb::u64 ended = wb::nanoseconds();
  long* const own = clocks + blockIdx.x * (2 + rounds);
  own[0] = began;
  own[1] = ended;
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) own[2 + round] = marks[round];
}
