// Linked into a peer's library with --wrap (workbench/experiments/flashinfer_library.py).
//
// The peer sizes its grids for a whole GPU and waits without a deadline, so its ranks could hang on
// one card. This tells each that it has only a share, and lets us see a grid before it runs.
#include <cuda_runtime_api.h>

extern "C" {

struct {
  int multiprocessors;  // what the peer is told; 0 tells the truth
  int dry_run;          // instead of launching, describe below the launch that fills the GPU most
  int blocks, threads, cluster, resident_blocks;
} workbench_share;

cudaError_t __real_cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t __real_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                       void** arguments);

cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  const cudaError_t status = __real_cudaDeviceGetAttribute(value, attribute, device);
  if (attribute == cudaDevAttrMultiProcessorCount && workbench_share.multiprocessors > 0)
    *value = workbench_share.multiprocessors;
  return status;
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                       void** arguments) {
  if (!workbench_share.dry_run) return __real_cudaLaunchKernelExC(config, kernel, arguments);
  const int blocks = config->gridDim.x * config->gridDim.y * config->gridDim.z;
  const int threads = config->blockDim.x * config->blockDim.y * config->blockDim.z;
  int cluster = 1, resident = 0;
  for (unsigned i = 0; i < config->numAttrs; ++i)
    if (config->attrs[i].id == cudaLaunchAttributeClusterDimension)
      cluster = config->attrs[i].val.clusterDim.x;
  cudaError_t status;
  if (cluster > 1) {
    status = cudaOccupancyMaxActiveClusters(&resident, kernel, config);
    resident *= cluster;
  } else {
    int device = 0, multiprocessors = 0;
    cudaGetDevice(&device);
    __real_cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
    status = cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, threads,
                                                           config->dynamicSmemBytes);
    resident *= multiprocessors;
  }
  if (status != cudaSuccess) resident = 0;
  auto& kept = workbench_share;
  if (kept.blocks == 0 || long(blocks) * kept.resident_blocks > long(kept.blocks) * resident)
    kept.blocks = blocks, kept.threads = threads, kept.cluster = cluster,
    kept.resident_blocks = resident;
  cudaGetLastError();
  return cudaSuccess;
}
}
