// Launches FlashInfer's fused Helix exchange and merge, without the NCCL window that its own
// launcher needs. flashinfer_helix.py calls it.
#include <cstdint>

#include "flashinfer/comm/dcp_lse_reduce.cuh"

namespace dcp = flashinfer::comm::dcp;

struct Call {
  __nv_bfloat16 *partial_o, *out;
  float* lse;
  ncclWindow_t window;
  cudaStream_t stream;
  int rank, ranks, entries, dim, blocks, spreads_rows;
};

// A workspace has the epoch and the flags, two slots of outputs, and two slots of statistics.
extern "C" int exchange_and_merge(Call* call) {
  size_t flags = dcp::kMetadataBytes, outputs = dcp::PayloadOffset(call->ranks);
  size_t lse_bytes = sizeof(float) * call->ranks * call->entries;
  size_t out_bytes = sizeof *call->out * call->ranks * call->entries * call->dim;
  size_t statistics = outputs + dcp::kNumSlots * out_bytes;
  unsigned char* own = call->window.rows + call->rank * call->window.row_bytes;
  int heads = 1;
  const bool* mask = nullptr;
  void* arguments[] = {&call->partial_o, &call->lse, &own,        &call->window, &flags,
                       &outputs,         &outputs,   &out_bytes,  &statistics,   &statistics,
                       &lse_bytes,       &call->out, &call->rank, &call->ranks,  &call->entries,
                       &call->entries,   &heads,     &call->dim,  &mask};
  const auto kernel = call->spreads_rows ? dcp::FusedKernel<__nv_bfloat16, true, true>
                                         : dcp::FusedKernel<__nv_bfloat16, true, false>;
  return cudaLaunchCooperativeKernel(reinterpret_cast<void*>(kernel), call->blocks,
                                     dcp::kFusedBlockSize, arguments, sizeof(float) * call->ranks,
                                     call->stream);
}
