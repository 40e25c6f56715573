// The state of one run: every queued launch of every rank, from start to finish.
#pragma once
#include <cstdio>
#include <deque>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "emulator/abi.h"
#include "emulator/fiber.h"
#include "emulator/job.h"

#define WB_EXPORT extern "C" __attribute__((visibility("default")))
#define WB_CALLER uint64_t(__builtin_return_address(0))

namespace emulator {

struct Thread;
struct Launch;

struct Barrier {
  uint32_t alive = 0, votes = 0;
  std::vector<Thread*> waiting;
  uint64_t last_passed = 0;  // in steps
};

struct Warp {
  uint32_t alive = 0, waiting = 0;  // lanes
  uint64_t last_passed = 0;
  Thread* lanes = nullptr;
  std::vector<uint32_t> messages;  // by peer: the most stores that one lane has made
};

struct SharedArray {
  const void* key;
  uint64_t begin, bytes;
  std::unique_ptr<char[]> storage;
};

struct Block {
  Barrier barrier;
  Barrier* cluster;
  uint32_t index, triggered = 0;
  std::vector<SharedArray> shared;
};

struct Thread {
  Launch* launch;
  Block* block;
  Warp* warp;
  uint32_t index;  // within the block
  Fiber* fiber = nullptr;
  uint64_t code = 0;  // where it last called the emulator from
  bool after_predecessor = false, triggered = false;
  uint32_t hops = 0;               // the longest chain of messages that it has waited for
  std::vector<uint32_t> messages;  // by peer

  // At a barrier or shuffle.
  uint32_t mask = 0, result = 0;
  int source = 0;
  uint64_t offered = 0, received = 0;

  // In a wait.
  std::vector<uint32_t> polled;  // places, as workspace.cpp numbers them
  uint32_t naps = 0;
  bool asleep = false;
  int peer = 0, line = 0;
  const char* file = nullptr;
};

struct Launch : wb_launch {
  uint32_t number;  // in the job
  uint64_t library;
  bool started = false, ordered = false;
  uint32_t threads_left = 0, blocks_triggered = 0;
  std::vector<Thread> all_threads;
  std::vector<Warp> all_warps;
  std::vector<Block> all_blocks;
  std::vector<Barrier> all_clusters;
  std::vector<Thread*> waiting_for_predecessor;

  bool is_host() const { return stream >= MAX_RANKS; }
};

struct Rank {
  std::deque<Launch*> queue;  // unfinished, in order
  std::vector<Thread*> ready;
  double speed = 1;
};

// A store on its way to a peer, within one aligned run of 16 bytes.
struct Flight {
  Thread* thread;
  uint64_t address, step, id;
  uint32_t place, owner, bytes, hops;  // hops is 0 for a plain store, which nobody waits for
  char data[16];
};

struct Traffic {
  uint64_t bytes = 0, messages = 0, hops = 0;
};

struct Machine {
  static constexpr uint32_t PLACES = 1 << 14;

  explicit Machine(const wb_job& job) : job(job), step(job.first_step), random_state(job.seed) {}

  const wb_job& job;
  std::vector<Launch> launches;
  std::vector<Rank> ranks = std::vector<Rank>(MAX_RANKS);  // by stream
  uint32_t rank_count = 0;
  Thread* current = nullptr;
  uint64_t step, random_state;
  uint32_t preemption = 0;  // one access in this many gives way
  FILE* events = nullptr;

  std::vector<Flight> flights;
  uint64_t flights_begun = 0;
  std::vector<int32_t> flight_at = std::vector<int32_t>(PLACES, -1);
  std::unordered_map<uint32_t, std::vector<std::pair<Thread*, uint32_t>>> sleepers;  // by place
  struct Arrival {
    uint32_t call = 0, read = 0;
    std::vector<uint32_t> hops;  // of each store in that call
  };
  std::unordered_map<uint64_t, Arrival> arrivals;  // by address
  std::vector<Traffic> traffic = std::vector<Traffic>(MAX_RANKS * MAX_RANKS);

  bool closing = false;      // only idle host threads are left
  bool expired = false;      // every deadline has passed
  std::string waits, fault;  // JSON, for the summary

  uint64_t random() {  // SplitMix64
    uint64_t z = random_state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }
  uint64_t below(uint64_t bound) { return (random() >> 32) * bound >> 32; }
};

inline Machine* machine;

inline Thread& called_from(uint64_t code) {
  machine->current->code = code;
  return *machine->current;
}

inline void make_ready(Thread& thread) {
  machine->ranks[thread.launch->stream].ready.push_back(&thread);
}

inline void give_way() {
  machine->current->polled.clear();
  make_ready(*machine->current);
  Fiber::suspend();
}

inline void perhaps_give_way() {
  if (machine->preemption && machine->below(machine->preemption) == 0) give_way();
}

inline void log(const Thread& thread, Event event) {
  if (!machine->events || machine->expired) return;  // what follows a timeout means nothing
  event.launch = thread.launch->number;
  event.thread = &thread - thread.launch->all_threads.data();
  event.code = thread.code - thread.launch->library;
  event.step = machine->step;
  fwrite(&event, sizeof event, 1, machine->events);
}

inline Event access_event(Kind kind, Order order, Space space, uint32_t owner, uint64_t address,
                          uint32_t bytes, uint64_t detail = 0) {
  return {kind, order, space, Scope::system, 0, 0, 0, owner, bytes, address, detail, 0};
}

inline Event sync_event(Kind kind, Scope scope = Scope::system, uint64_t detail = 0) {
  return {kind, Order::plain, Space::symmetric, scope, 0, 0, 0, 0, 0, 0, detail, 0};
}

// scheduler.cpp
void run_to_end();
void require_predecessor(const Thread& thread);
// summary.cpp
void note_fault(const Thread& thread, const std::string& what, uint64_t address = 0);
[[noreturn]] void fault(const std::string& what, uint64_t address = 0);
void note_waits();
void write_summary();
// accesses.cpp
const wb_region* region_at(uint64_t address, uint64_t bytes);
// barriers.cpp
void leave_barriers(Thread& thread);
// workspace.cpp
void store(Thread& thread, const wb_place& place, Order order, const void* value);
void count_read(const Thread& thread, int owner, uint64_t bytes);
void land_one();
void land_all_of(const Launch& launch);
void sleep_on_polled(Thread& thread);
bool wake_sleepers();

}  // namespace emulator
