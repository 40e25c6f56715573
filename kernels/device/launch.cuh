// What a launch tells its kernel, and programmatic dependent launch (PDL).
// workbench/runtime/launch.py packs these structs.
#pragma once
#include "device/clock.cuh"
#include "device/memory.cuh"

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
  u64 rank, first;
  u64 delay;                    // nanoseconds
  u64 timeline;                 // address of this rank's marks
  u64 arguments[WB_ARGUMENTS];  // a word for each, then the items of the lists
};

struct Parameters {
  GroupParameters group;
  RankParameters ranks[WB_LOCAL_RANKS];  // by blockIdx.z
};

// A kernel parameter that takes a tuple of integers or tensors for each rank.
template <class T>
struct List {
  const u64* words;
  int size;
  WB_VERB T operator[](int index) const { return (T)words[index]; }
};

class Comm;

// The first parameter of a kernel that opens and closes its call itself, to overlap work with that.
class Launch {
 public:
  WB_VERB Launch(const GroupParameters& group, const RankParameters& own)
      : group(group), own(own) {}

  WB_VERB int rank() const { return int(own.rank); }
  WB_VERB int size() const {
#ifdef WB_EMULATED
    return int(group.size);
#else
    return WB_RANKS;
#endif
  }

  // Orders everything that earlier launches on this rank did before what this thread does next.
  // Under PDL, no tensor or workspace may be touched before it.
  WB_VERB void wait_for_predecessor() const {
#if defined(WB_EMULATED)
    wb_wait_for_predecessor();
#elif __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  }

  // The same, once two even addresses are worked out. The assembler would otherwise put that work
  // off until after the wait, where it costs time.
  WB_VERB void wait_for_predecessor(const void* first, const void* second) const {
#if defined(WB_EMULATED)
    wb_wait_for_predecessor();
#elif __CUDA_ARCH__ >= 900
    asm volatile("{ .reg .pred even; setp.ne.u64 even, %0, 1; @even griddepcontrol.wait; }" ::"l"(
                     u64(first) | u64(second))
                 : "memory");
#endif
  }

  // Lets the next launch start and run up to its own wait, if there is room for it.
  WB_VERB void release_successor() const {
#if defined(WB_EMULATED)
    wb_release_successor();
#elif __CUDA_ARCH__ >= 900
    if (group.has_room) asm volatile("griddepcontrol.launch_dependents;");
#endif
  }

  // Every thread calls this once, after the wait, and later greet() and leave() on the result.
  WB_VERB Comm enter() const;

 protected:
  const GroupParameters& group;
  const RankParameters& own;

  WB_VERB int in_world(int member) const {
#ifdef WB_EMULATED
    wb_require_peer(member, size());
#else
    if (WB_RANKS == WB_WORLD) return member;
#endif
    return int(own.first) + member * int(group.stride);
  }
};

}  // namespace wb
