// Launches SGLang's push all-reduce, alone or with its residual and RMS norm. sglang.py calls it.
#include <sgl_kernel/distributed/push/epilogue/residual_rms_norm.cuh>
#include <sgl_kernel/distributed/push/epilogue/store.cuh>
#include <sgl_kernel/distributed/push/kernel.cuh>
#include <sgl_kernel/distributed/push/prologue/load.cuh>

namespace push = sglang::device::distributed::push;

enum Form { ONESHOT, ONESHOT_ONE_WAVE, ONESHOT_TRIGGER_EARLY, TWOSHOT };

struct Call {
  __nv_bfloat16 *x, *residual, *weight, *out, *residual_out;  // no weight, no norm
  uint8_t* workspaces[8];
  void* counter;
  cudaStream_t stream;
  int rank, ranks, tokens, hidden, cluster, form;
};

template <int RANKS, int HIDDEN, int CLUSTER, class Epilogue>
static int launch(const Call& call, typename Epilogue::Params epilogue) {
  using push::Load;
  push::PushParams<RANKS, Load, Epilogue> params = {{call.x}, epilogue};
  for (int peer = 0; peer < RANKS; ++peer) params.ws.workspaces[peer] = call.workspaces[peer];
  params.ws.counter = static_cast<decltype(params.ws.counter)>(call.counter);
  params.ws.slot_bytes = call.tokens * HIDDEN * sizeof *call.x, params.rank = call.rank;

  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {1, CLUSTER, 1};
  const cudaLaunchConfig_t config = {
      dim3(call.tokens, CLUSTER), dim3(HIDDEN / 8 / CLUSTER), 0, call.stream, attributes, 2};
#define KERNEL(name, early, occupancy) \
  push::name<RANKS, HIDDEN, CLUSTER, true, early, false, occupancy, Load, Epilogue>
  void (*const kernels[])(decltype(params)) = {
      KERNEL(fused_all_reduce_1shot, false, 0), KERNEL(fused_all_reduce_1shot, false, 1),
      KERNEL(fused_all_reduce_1shot, true, 1), KERNEL(fused_all_reduce_2shot, false, 0)};
  return cudaLaunchKernelEx(&config, kernels[call.form], params);
}

template <int RANKS, int HIDDEN, int CLUSTER, int... OTHERS>
static int with_cluster(const Call& call) {
  if (call.cluster == CLUSTER && call.weight == nullptr)
    return launch<RANKS, HIDDEN, CLUSTER, push::Store<HIDDEN>>(call, {call.out});
  if (call.cluster == CLUSTER)
    return launch<RANKS, HIDDEN, CLUSTER, push::ResidualRMSNorm<HIDDEN>>(
        call, {call.out, call.residual, call.residual_out, call.weight, 1e-6f});
  if constexpr (sizeof...(OTHERS) > 0) return with_cluster<RANKS, HIDDEN, OTHERS...>(call);
  return cudaErrorInvalidValue;
}

template <int RANKS>
static int with_ranks(const Call& call) {
  return call.hidden == 4096 ? with_cluster<RANKS, 4096, 1, 2, 4, 8>(call)
                             : with_cluster<RANKS, 7168, 1, 2, 4, 7>(call);
}

extern "C" int all_reduce(const Call* call) {
  return (call->ranks == 2   ? with_ranks<2>
          : call->ranks == 4 ? with_ranks<4>
                             : with_ranks<8>)(*call);
}
