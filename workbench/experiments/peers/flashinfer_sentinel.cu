// FlashInfer offers the sentinel protocol of its MoE all-to-all only to Blackwell. Its kernels use
// no instruction that Hopper lacks, so this builds them for Hopper too.
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstdio>

#include "tensorrt_llm/common/envUtils.h"

#if __CUDA_ARCH__ == 900
#undef __CUDA_ARCH__
#define __CUDA_ARCH__ 1000
#endif
#include "nvlink_one_sided_sentinel.cu"
