// Carries a benchmark's payload between a rank's tensors and its windows, outside the timed loop.
#pragma once
#include "device/packed.cuh"

// All threads of a block call it.
WB_VERB void copy_payload(uint8_t* to, const uint8_t* from, long bytes) {
  const bool aligned = (wb::u64(to) | wb::u64(from)) % sizeof(wb::Pack) == 0;
  const long packs = aligned ? bytes / sizeof(wb::Pack) : 0;
#pragma unroll 1
  for (long i = threadIdx.x; i < packs; i += blockDim.x)
    reinterpret_cast<wb::Pack*>(to)[i] = reinterpret_cast<const wb::Pack*>(from)[i];
#pragma unroll 1
  for (long i = packs * sizeof(wb::Pack) + threadIdx.x; i < bytes; i += blockDim.x) to[i] = from[i];
}
