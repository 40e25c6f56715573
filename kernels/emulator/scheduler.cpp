// Decides, from the seed, which thread runs next and when stores land; starts and ends launches.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "emulator/machine.h"

namespace emulator {
namespace {

void start(Launch& launch) {
  const uint32_t warps = (launch.threads + 31) / 32;
  launch.started = true;
  launch.threads_left = launch.blocks * launch.threads;
  launch.all_threads.resize(launch.threads_left);
  launch.all_warps.resize(launch.blocks * warps);
  launch.all_blocks.resize(launch.blocks);
  launch.all_clusters.resize(launch.blocks / launch.cluster);
  for (uint32_t b = 0; b < launch.blocks; ++b) {
    Block& block = launch.all_blocks[b];
    block.index = b;
    block.barrier.alive = launch.threads;
    block.cluster = &launch.all_clusters[b / launch.cluster];
    block.cluster->alive += launch.threads;
    for (uint32_t t = 0; t < launch.threads; ++t) {
      Thread& thread = launch.all_threads[b * launch.threads + t];
      thread.launch = &launch;
      thread.block = &block;
      thread.warp = &launch.all_warps[b * warps + t / 32];
      thread.index = t;
      thread.after_predecessor = !launch.pdl;
      if (t % 32 == 0) thread.warp->lanes = &thread;
      thread.warp->alive |= 1u << t % 32;
      make_ready(thread);
    }
  }
  log(launch.all_threads[0], sync_event(Kind::start));
}

// Moves a rank's queue on. A launch starts when the one before it has finished or, under PDL, when
// all of that one's blocks have triggered.
void advance(Rank& rank) {
  while (!rank.queue.empty()) {
    Launch& head = *rank.queue.front();
    if (!head.started) start(head);
    if (!head.ordered) {
      head.ordered = true;
      log(head.all_threads[0], sync_event(Kind::ordered));
      for (Thread* thread : head.waiting_for_predecessor) make_ready(*thread);
    }
    if (head.threads_left > 0) break;
    land_all_of(head);
    log(head.all_threads[0], sync_event(Kind::finish));
    rank.queue.pop_front();
  }
  if (rank.queue.size() < 2) return;
  Launch &head = *rank.queue[0], &next = *rank.queue[1];
  if (next.pdl && !next.started && head.blocks_triggered == head.blocks) start(next);
}

void trigger(Thread& thread) {
  if (thread.triggered) return;
  thread.triggered = true;
  Launch& launch = *thread.launch;
  if (++thread.block->triggered == launch.threads && ++launch.blocks_triggered == launch.blocks)
    advance(machine->ranks[launch.stream]);
}

void run_kernel() {
  const Launch& launch = *machine->current->launch;
  launch.entry(reinterpret_cast<const void*>(launch.parameters.begin));
}

void run_one(Rank& rank) {
  std::swap(rank.ready[machine->below(rank.ready.size())], rank.ready.back());
  Thread& thread = *rank.ready.back();
  rank.ready.pop_back();
  if (!thread.fiber && !(thread.fiber = Fiber::take(run_kernel)))
    return note_fault(thread, "found no memory for its stack");
  ++machine->step;
  machine->current = &thread;
  thread.fiber->resume();
  if (!thread.fiber->finished()) return;
  thread.fiber->give_back();
  thread.fiber = nullptr;
  *machine->job.progress += 1;
  leave_barriers(thread);
  trigger(thread);
  if (--thread.launch->threads_left == 0) advance(rank);
}

// Speeds differ by orders of magnitude, so that one rank may run calls ahead of another and stores
// may stay in flight for as long as anything else can move.
double draw_speed() { return 1. / double(1ull << 4 * machine->below(4)); }

uint32_t lateness(const Rank& rank) {
  return rank.queue.empty() ? 0 : rank.queue.front()->lateness;
}

// Runs a few threads of one rank or lands a few stores. False when nothing can move.
bool move_something(double wire_speed, uint32_t allowed_lateness) {
  const auto speed = [&](const Rank& rank) {
    return rank.ready.empty() || lateness(rank) > allowed_lateness ? 0. : rank.speed;
  };
  double total = machine->flights.empty() ? 0 : wire_speed;
  for (uint32_t r = 0; r < machine->rank_count; ++r) total += speed(machine->ranks[r]);
  if (total == 0) return false;
  double pick = total * double(machine->random() >> 11) * 0x1p-53;
  uint64_t burst = 1 + machine->below(32);
  for (uint32_t r = 0; r < machine->rank_count; ++r) {
    Rank& rank = machine->ranks[r];
    if ((pick -= speed(rank)) >= 0) continue;
    while (burst-- && !rank.ready.empty() && machine->fault.empty()) run_one(rank);
    return true;
  }
  while (burst-- && !machine->flights.empty()) land_one();
  return true;
}

bool kernels_have_ended() {
  return std::all_of(machine->ranks.begin(), machine->ranks.begin() + MAX_RANKS,
                     [](const Rank& rank) { return rank.queue.empty(); });
}

double seconds_to_wait() {
  if (*machine->job.failed) return 0;
  for (const Rank& rank : machine->ranks)
    if (!rank.queue.empty())
      for (const Thread& thread : rank.queue.front()->all_threads)
        if (thread.asleep && thread.peer == WB_ANY_HOST_THREAD) return machine->job.host_patience;
  return machine->job.patience;
}

// Lets sleeping threads poll again, for stores from outside the job, until the deadline passes.
class Patience {
 public:
  bool lasts() {
    const auto now = std::chrono::steady_clock::now();
    if (progress != *machine->job.progress) since = now;
    progress = *machine->job.progress;
    if (std::chrono::duration<double>(now - since).count() >= seconds_to_wait()) return false;
    usleep(100);
    return wake_sleepers();
  }

 private:
  std::chrono::steady_clock::time_point since = std::chrono::steady_clock::now();
  uint64_t progress = 0;
};

void note_stuck_barrier() {
  for (Launch& launch : machine->launches)
    for (Thread& thread : launch.all_threads)
      if (thread.fiber && launch.ordered && !launch.is_host())
        return note_fault(thread, "waits at a barrier or shuffle that other threads never reach");
}

}  // namespace

void require_predecessor(const Thread& thread) {
  if (!thread.after_predecessor)
    fault(
        "touches global memory before wait_for_predecessor(), while the launch before it may still "
        "run");
}

void run_to_end() {
  machine->launches.resize(machine->job.launch_count);
  for (uint32_t i = 0; i < machine->job.launch_count; ++i) {
    Launch& launch = machine->launches[i];
    static_cast<wb_launch&>(launch) = machine->job.launches[i];
    launch.number = i;
    Dl_info library;
    dladdr(reinterpret_cast<void*>(launch.entry), &library);
    launch.library = uint64_t(library.dli_fbase);
    machine->rank_count = std::max(machine->rank_count, launch.stream + 1);
    machine->ranks.resize(std::max<size_t>(machine->rank_count, MAX_RANKS));
    machine->ranks[launch.stream].queue.push_back(&launch);
  }
  for (Rank& rank : machine->ranks) advance(rank);

  Patience patience;
  double wire_speed = 1;
  for (uint64_t until_redraw = 0; machine->fault.empty(); --until_redraw) {
    if (until_redraw == 0) {
      until_redraw = 16ull << machine->below(12);
      for (Rank& rank : machine->ranks) rank.speed = draw_speed();
      wire_speed = draw_speed();
      machine->preemption = 4 << 2 * machine->below(4);
    }
    if (move_something(wire_speed, 0) || move_something(wire_speed, machine->expired ? 2 : 1))
      continue;
    if (kernels_have_ended()) {
      machine->closing = true;
      if (wake_sleepers()) continue;
      break;
    }
    if (machine->expired) {
      note_stuck_barrier();
      break;
    }
    if (patience.lasts()) continue;
    note_waits();
    machine->expired = true;
    wake_sleepers();
  }
  machine->current = nullptr;
  for (Launch& launch : machine->launches)
    for (Thread& thread : launch.all_threads)
      if (thread.fiber) thread.fiber->give_back();
}

}  // namespace emulator

using namespace emulator;

WB_EXPORT unsigned wb_index(wb_index_kind kind) {
  const Thread& thread = *machine->current;
  switch (kind) {
    case WB_THREAD:
      return thread.index;
    case WB_BLOCK:
      return thread.block->index;
    case WB_THREADS:
      return thread.launch->threads;
    case WB_BLOCKS:
      return thread.launch->blocks;
    case WB_CALL:
      return thread.launch->call;
    default:
      return thread.launch->local_rank;
  }
}

WB_EXPORT int wb_cluster_blocks() { return machine->current->launch->cluster; }
WB_EXPORT unsigned long long wb_now() { return ++machine->step; }

WB_EXPORT void wb_yield() {
  called_from(WB_CALLER);
  give_way();
}

WB_EXPORT bool wb_next_step(bool was_busy) {
  Thread& thread = called_from(WB_CALLER);
  if (was_busy) give_way();
  else if (!machine->closing) sleep_on_polled(thread);
  return !machine->closing;
}

WB_EXPORT void wb_trap(const char* why) {
  called_from(WB_CALLER);
  fault(why);
}

WB_EXPORT void wb_wait_for_predecessor() {
  Thread& thread = called_from(WB_CALLER);
  if (!thread.launch->ordered) {
    thread.launch->waiting_for_predecessor.push_back(&thread);
    Fiber::suspend();
  }
  thread.after_predecessor = true;
}

WB_EXPORT void wb_release_successor() {
  Thread& thread = called_from(WB_CALLER);
  if (!thread.after_predecessor)
    fault("calls release_successor() before wait_for_predecessor(), which lets launches pile up");
  trigger(thread);
}
