// Stands in for NCCL's header in flashinfer_merge.cu. All ranks' workspaces are rows of one tensor.
#pragma once

struct ncclWindow_t {
  unsigned char* rows;
  size_t row_bytes;
};

__device__ inline void* ncclGetLsaPointer(ncclWindow_t window, size_t offset, int peer) {
  return window.rows + peer * window.row_bytes + offset;
}
