// Linked into a peer's library with --wrap (workbench/experiments/flashinfer.py).
//
// The peer sizes its grids for a whole GPU and waits without a deadline, so its ranks could hang on
// one card. This tells each that it has only a share, and lets us see a grid before it runs.
#include <cuda_runtime_api.h>

extern "C" {

struct {
  int multiprocessors;  // what the peer is told; 0 tells the truth
  int dry_run;          // describe the next launches below instead of making them
  int blocks, threads, cluster, resident_blocks;
} workbench_share;

cudaError_t __real_cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t __real_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments);

cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  const cudaError_t status = __real_cudaDeviceGetAttribute(value, attribute, device);
  if (attribute == cudaDevAttrMultiProcessorCount && workbench_share.multiprocessors > 0)
    *value = workbench_share.multiprocessors;
  return status;
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  if (!workbench_share.dry_run) return __real_cudaLaunchKernelExC(config, kernel, arguments);
  workbench_share.blocks = config->gridDim.x;
  workbench_share.threads = config->blockDim.x;
  workbench_share.cluster = 1;
  for (unsigned i = 0; i < config->numAttrs; ++i)
    if (config->attrs[i].id == cudaLaunchAttributeClusterDimension)
      workbench_share.cluster = config->attrs[i].val.clusterDim.x;
  int resident = 0;
  cudaError_t status;
  if (workbench_share.cluster > 1) {
    status = cudaOccupancyMaxActiveClusters(&resident, kernel, config);
    resident *= workbench_share.cluster;
  } else {
    int device = 0, multiprocessors = 0;
    cudaGetDevice(&device);
    __real_cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
    status = cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, config->blockDim.x,
                                                           config->dynamicSmemBytes);
    resident *= multiprocessors;
  }
  workbench_share.resident_blocks = status == cudaSuccess ? resident : 0;
  cudaGetLastError();
  return cudaSuccess;
}
}
