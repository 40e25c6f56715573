// Launches vLLM's custom all-reduce, as FlashInfer ships it, in the way that a captured graph does:
// each rank reads its peers' inputs where they lie. vllm.py calls it.
#include "flashinfer/comm/vllm_custom_all_reduce.cuh"

struct Call {
  vllm::RankData* inputs;  // on the device: every rank's address
  vllm::Signal* signals[8];
  __nv_bfloat16* out;
  cudaStream_t stream;
  int rank, ranks, packs, blocks, stages;
};

template <int RANKS>
static int launch(const Call& call) {
  vllm::RankSignals signals = {};
  for (int peer = 0; peer < RANKS; ++peer) signals.signals[peer] = call.signals[peer];
  const cudaLaunchConfig_t config = {dim3(call.blocks), dim3(512), 0, call.stream};
  return cudaLaunchKernelEx(
      &config,
      call.stages == 1 ? vllm::cross_device_reduce_1stage<__nv_bfloat16, RANKS>
                       : vllm::cross_device_reduce_2stage<__nv_bfloat16, RANKS>,
      call.inputs, signals, call.signals[call.rank], call.out, call.rank, call.packs);
}

extern "C" int signal_bytes() { return sizeof(vllm::Signal); }
extern "C" int most_blocks() { return vllm::kMaxBlocks; }

extern "C" int all_reduce(const Call* call) {
  return (call->ranks == 2 ? launch<2> : call->ranks == 4 ? launch<4> : launch<8>)(*call);
}
