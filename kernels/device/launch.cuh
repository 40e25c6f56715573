// What a launch tells its kernel, and programmatic dependent launch (PDL).
// workbench/runtime/backend/call.py packs these structs.
#pragma once
#include "device/aliases.cuh"
#include "device/clock.cuh"
#include "device/memory.cuh"
#include "device/settled.cuh"

namespace wb {

struct GroupParameters {
  u64 size, stride;  // rank p of the group is rank first + p * stride of the world
  u64 signature;     // of the call: operation, size, algorithm and grid
  u64 timeout;       // nanoseconds
  u64 failures;      // address of the Failures, in host memory
  u64 has_room;      // whether a PDL successor fits beside this launch
  u64 buffer_bytes;  // what the call asked for, of each half of the workspace
  Window header, workspace, registered;
};

struct RankParameters {
  u64 header;                   // its own, so that the first loads need look nothing up
  u64 delay;                    // nanoseconds
  u64 arguments[WB_ARGUMENTS];  // a word for each, then the items of the lists
  u64 rank, first;
  u64 workspace;  // its own
  u64 timeline;   // address of this rank's marks
};

// A launch finds the constant cache cold, and each further line of it costs about 0.05 us. The
// first six words share the line that every kernel reads.
struct Parameters {
  RankParameters ranks[WB_LOCAL_RANKS];  // by blockIdx.z
  GroupParameters group;
};

// A kernel parameter that takes a tuple of integers or tensors for each rank.
template <class T>
struct List {
  const u64* words;
  int size;
  WB_VERB T operator[](int index) const { return (T)words[index]; }
};

// A kernel parameter whose value is compiled in. Each value has a build of its own.
template <class T>
using Constant = T;

class Comm;

namespace detail {
// The epoch is the top 44 bits of a word. Leaving blocks add up to one TICK in the bits below, so
// it moves on just when the last has left, and it wraps by itself.
constexpr u64 TICK = 1ull << 20;
}  // namespace detail

// The first parameter of a kernel that opens and closes its call itself, to overlap work with that.
class Launch {
 public:
  WB_VERB Launch(const GroupParameters& group, const RankParameters& own)
      : group(group),
        own(own),
        own_rank(int(own.rank)),
        own_header(own.header),
        own_workspace(own.workspace),
        half_bytes(u32(group.workspace.bytes / 2)),
        thread_in_first_block(blockIdx.x == 0 ? threadIdx.x : NO_THREAD),
        share_of_tick(threadIdx.x != 0  ? 0
                      : blockIdx.x != 0 ? 1
                                        : detail::TICK - (gridDim.x - 1)) {}

  WB_VERB int rank() const { return own_rank; }
  WB_VERB int size() const {
#ifdef WB_GENERIC
    return int(group.size);
#else
    return WB_RANKS;
#endif
  }

  // Comes just before the wait. Works out what the verbs need after it, into eight registers, and
  // keeps all that was settled() on this side of it.
  WB_VERB void settle() {
    own_rank = settled(own_rank);
    own_header = settled(own_header);
    own_workspace = settled(own_workspace);
    half_bytes = settled(half_bytes);
    thread_in_first_block = settled(thread_in_first_block);
    share_of_tick = settled(share_of_tick);
#ifndef WB_GENERIC
    // Never taken. The assembler moves the wait up as far as the last branch.
    for (u32 never = blockIdx.y; never != 0; never /= 2) __nanosleep(never);
#endif
  }

  // Orders everything that earlier launches on this rank did before what this thread does next.
  // Under PDL, no tensor or workspace may be touched before it.
  WB_VERB void pdl_wait() const {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  }

  // Lets the next launch start and run up to its own wait, if there is room for it.
  WB_VERB void pdl_trigger() const {
#if __CUDA_ARCH__ >= 900
    if (group.has_room) asm volatile("griddepcontrol.launch_dependents;");
#endif
  }

  // Every thread calls this once, after the wait, and later handshake() and leave() on the result.
  WB_VERB Comm enter() const;

  // For a wb::Symmetric parameter: the registered tensor at `address` on this rank.
  template <class T>
  WB_VERB Symmetric<T> symmetric(u64 address) const {
    const long offset = address - group.registered.base[self()];
    return {&group.registered, offset, address, offset, long(group.registered.bytes)};
  }

  WB_LAUNCH_ALIASES

 protected:
  const GroupParameters& group;
  const RankParameters& own;
  int own_rank;
  u64 own_header, own_workspace;
  u32 half_bytes;
  static constexpr int NO_THREAD = 1 << 30;
  int thread_in_first_block;  // which sends and awaits the handshakes
  u32 share_of_tick;          // what this thread adds to the epoch

  WB_VERB int self() const { return unchecked_in_world(rank()); }
  WB_VERB int in_world(int member) const {
    WB_ASSERT(u32(member) < u32(size()), "names rank %ld in a group of %ld", member, size());
    return unchecked_in_world(member);
  }

 private:
  WB_VERB int unchecked_in_world(int member) const {
#ifndef WB_GENERIC
    if (WB_RANKS == WB_WORLD) return member;
#endif
    return int(own.first) + member * int(group.stride);
  }
};

}  // namespace wb
