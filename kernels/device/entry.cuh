// The real entry point. It picks out this rank's arguments and calls the kernel with them.
// workbench/runtime/jit/source.py puts this file before every kernel, and writes the call after it.
#pragma once
#include "device/cluster.cuh"
#include "device/comm.cuh"
#include "device/overloads.cuh"

// Compiled in, it spares each cluster barrier a test.
#if defined(WB_HOPPER) && WB_CLUSTER > 1
#define WB_CLUSTER_SHAPE __cluster_dims__(WB_CLUSTER)
#else
#define WB_CLUSTER_SHAPE
#endif

#define WB_ENTRY(name, ...)                                                  \
  extern "C" __global__ void WB_CLUSTER_SHAPE __launch_bounds__(__VA_ARGS__) \
      name(const __grid_constant__ wb::Parameters parameters)

namespace wb::detail {

WB_VERB void* as_pointer(u64 argument) {
  // Not __cvta_global_to_generic: NVRTC 13.0 never finishes if a loop reassigns its result.
  void* const generic = reinterpret_cast<void*>(argument);
  __builtin_assume(__isGlobal(generic));
  return generic;
}

// For a kernel whose first parameter is a Launch.
template <class Kernel>
WB_VERB void run_launch(const Parameters& parameters, Site, Kernel kernel) {
  const RankParameters& own = parameters.ranks[WB_LOCAL_RANKS > 1 ? blockIdx.z : 0];
  hold_back(own.delay);
#ifdef WB_TIMELINE
  if (threadIdx.x == 0)
    pen() = {static_cast<Mark*>(as_pointer(own.timeline)) + blockIdx.x * MARKS, 0};
#endif
  phase("start");
  Launch launch(parameters.group, own);
  kernel(launch, own.arguments);
  phase("");
}

// For a kernel that does not communicate.
template <class Kernel>
WB_VERB void run_alone(const Parameters& parameters, Site site, Kernel kernel) {
  run_launch(parameters, site, [&](Launch& launch, const u64* arguments) WB_LAMBDA {
    launch.pdl_wait();  // earlier launches are done with the tensors
    launch.pdl_trigger();
    kernel(launch, arguments);
  });
}

// For a kernel whose first parameter is a Comm.
template <class Kernel>
WB_VERB void run_comm(const Parameters& parameters, Site site, Kernel kernel) {
  run_alone(parameters, site, [&](Launch& launch, const u64* arguments) WB_LAMBDA {
    Comm comm = launch.enter();
    comm.handshake();
    kernel(comm, arguments);
    phase("leave");
    comm.leave(site);
  });
}

}  // namespace wb::detail
