// Block, cluster and warp barriers, and shuffles. A thread that has returned counts as arrived.
#include <algorithm>

#include "emulator/machine.h"

namespace emulator {
namespace {

// What one of the threads has waited for, all have.
void share_history(const std::vector<Thread*>& threads) {
  uint32_t hops = 0;
  bool after_predecessor = false;
  for (const Thread* thread : threads) {
    hops = std::max(hops, thread->hops);
    after_predecessor |= thread->after_predecessor;
  }
  for (Thread* thread : threads) {
    thread->hops = hops;
    thread->after_predecessor = after_predecessor;
  }
}

void open_if_full(Barrier& barrier, Scope scope) {
  if (barrier.waiting.empty() || barrier.waiting.size() < barrier.alive) return;
  barrier.last_passed = ++machine->step;
  log(*barrier.waiting[0], sync_event(Kind::barrier, scope));
  share_history(barrier.waiting);
  for (Thread* thread : barrier.waiting) {
    thread->result = barrier.votes;
    make_ready(*thread);
  }
  barrier.waiting.clear();
  barrier.votes = 0;
}

void wait_at(Barrier& barrier, Scope scope, Thread& thread) {
  thread.polled.clear();
  barrier.waiting.push_back(&thread);
  open_if_full(barrier, scope);
  Fiber::suspend();
}

constexpr int NO_SHUFFLE = -1;

// Lanes meet when all that are alive in `mask` wait with that mask.
void meet_if_full(Warp& warp, uint32_t mask) {
  const uint32_t lanes = mask & warp.alive;
  if (!lanes || (warp.waiting & lanes) != lanes) return;
  std::vector<Thread*> threads;
  uint32_t ballot = 0;
  for (int lane = 0; lane < 32; ++lane) {
    if (!(lanes >> lane & 1)) continue;
    if (warp.lanes[lane].mask != mask) return;
    threads.push_back(&warp.lanes[lane]);
    ballot |= uint32_t(warp.lanes[lane].offered != 0) << lane;
  }
  warp.waiting &= ~lanes;
  if (threads[0]->source == NO_SHUFFLE) {  // a shuffle orders no memory
    warp.last_passed = ++machine->step;
    log(*threads[0], sync_event(Kind::barrier, Scope::warp, lanes));
    share_history(threads);
  }
  for (Thread* thread : threads) {
    const bool present = thread->source >= 0 && lanes >> thread->source & 1;
    thread->received = present ? warp.lanes[thread->source].offered : ~0ull;
    thread->result = ballot;
    make_ready(*thread);
  }
}

void meet(Thread& thread, uint32_t mask, uint64_t value, int source) {
  if (!(mask >> thread.index % 32 & 1)) fault("is not in the mask of its own warp operation");
  thread.mask = mask;
  thread.offered = value;
  thread.source = source;
  thread.warp->waiting |= 1u << thread.index % 32;
  meet_if_full(*thread.warp, mask);
  Fiber::suspend();
}

}  // namespace

void leave_barriers(Thread& thread) {
  Warp& warp = *thread.warp;
  warp.alive &= ~(1u << thread.index % 32);
  for (int lane = 0; lane < 32 && warp.waiting; ++lane)
    if (warp.waiting >> lane & 1) meet_if_full(warp, warp.lanes[lane].mask);
  --thread.block->barrier.alive;
  open_if_full(thread.block->barrier, Scope::block);
  --thread.block->cluster->alive;
  open_if_full(*thread.block->cluster, Scope::cluster);
}

}  // namespace emulator

using namespace emulator;

WB_EXPORT int wb_sync_block(int vote) {
  Thread& thread = called_from(WB_CALLER);
  thread.block->barrier.votes += vote;
  wait_at(thread.block->barrier, Scope::block, thread);
  return thread.result;
}

WB_EXPORT void wb_sync_cluster() {
  Thread& thread = called_from(WB_CALLER);
  wait_at(*thread.block->cluster, Scope::cluster, thread);
}

WB_EXPORT void wb_sync_warp(unsigned mask) { meet(called_from(WB_CALLER), mask, 0, NO_SHUFFLE); }

WB_EXPORT unsigned long long wb_shuffle(unsigned mask, unsigned long long value, int source,
                                        unsigned* ballot) {
  Thread& thread = called_from(WB_CALLER);
  meet(thread, mask, value, source);
  if (ballot) *ballot = thread.result;
  return thread.received;
}
