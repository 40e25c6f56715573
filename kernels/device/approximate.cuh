// Arithmetic in one instruction. CUDA's own intrinsics spend several more on subnormal numbers,
// which these flush to zero.
#pragma once
#include "device/platform.cuh"

namespace wb {

WB_VERB float fast_exp(float x) {
#ifdef WB_EMULATED
  return expf(x);
#else
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.4426950408889634f));
  return result;
#endif
}

WB_VERB float fast_reciprocal(float x) {
#ifdef WB_EMULATED
  return 1.f / x;
#else
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#endif
}

// The largest of a whole warp's values, none of which is NaN. It is exact.
WB_VERB float warp_largest(float value) {
#ifdef WB_EMULATED
  for (int distance = 16; distance > 0; distance /= 2)
    value = fmaxf(value, __shfl_xor_sync(~0u, value, distance));
  return value;
#else
  // With the bits of negative floats flipped, they compare as integers.
  const int bits = __float_as_int(value);
  const int largest = __reduce_max_sync(~0u, bits ^ (bits >> 31 & 0x7fffffff));
  return __int_as_float(largest ^ (largest >> 31 & 0x7fffffff));
#endif
}

}  // namespace wb
