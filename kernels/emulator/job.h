// What the host hands to the emulator (workbench/runtime/cpu/native.py mirrors it), and the event
// log that a run hands to the race tracker.
#pragma once
#include <cstdint>

struct wb_range {
  uint64_t begin, end;
};

// Memory that outlives a launch and is reached by address: pinned memory, and windows.
struct wb_region {
  wb_range range;
  int32_t owner;  // a rank, or COMMON
};

// One rank's part of one call, or a host thread for the length of a job.
struct wb_launch {
  void (*entry)(const void* parameters);
  wb_range parameters;
  const wb_range* tensors;
  uint32_t tensor_count;
  uint32_t call;  // the same on every rank
  uint32_t rank, local_rank;
  uint32_t stream;  // the rank, or from MAX_RANKS on a host thread
  uint32_t blocks, threads, cluster, shared_bytes;
  uint32_t pdl;
  uint32_t lateness;  // 1: runs only when no other rank can; 2: only after their waits have expired
};

struct wb_job {
  const wb_launch* launches;
  uint64_t launch_count;
  const wb_region* regions;
  uint64_t region_count;
  uint64_t seed;
  uint64_t first_step;
  double patience;       // seconds to wait for other processes when nothing here can move
  double host_patience;  // and for Python's threads
  const volatile uint32_t* failed;  // the world's abort flag
  volatile uint64_t* progress;
  int32_t summary_file, event_file, tensor_file;  // descriptors; event_file may be -1
};

namespace emulator {

constexpr int MAX_RANKS = 64, MAX_STREAMS = 256, COMMON = -1;

enum class Order : uint8_t { plain, relaxed, acquire, release };
enum class Space : uint8_t { symmetric, tensor, shared };
enum class Scope : uint8_t { warp, block, cluster, gpu, system };

enum class Kind : uint8_t {
  start,    // the launch's threads exist
  ordered,  // its predecessor has finished
  finish,
  read,
  write,
  update,   // an atomic read and write
  consume,  // a plain write over the value that this thread just read
  land,     // a write to a peer becomes visible
  fence,
  barrier,
};

struct Event {
  Kind kind;
  Order order;
  Space space;
  Scope scope;
  uint32_t launch, thread;  // the thread counts through the launch's blocks
  uint32_t code;            // offset of the instruction in the kernel's library
  uint32_t owner;           // the rank whose memory it is
  uint32_t bytes;
  uint64_t address;
  uint64_t detail;  // pairs a remote write with its landings; the lanes of a warp barrier
  uint64_t step;
};

}  // namespace emulator
