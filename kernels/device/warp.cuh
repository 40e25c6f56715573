// What the lanes of a whole warp work out together. Every lane gets the same bits.
#pragma once
#include "device/platform.cuh"

namespace wb {

WB_VERB float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

WB_VERB u32 warp_largest(u32 word) {
#ifdef WB_EMULATED
  for (int distance = 16; distance > 0; distance /= 2)
    word = max(word, __shfl_xor_sync(~0u, word, distance));
  return word;
#else
  return __reduce_max_sync(~0u, word);
#endif
}

// None may be NaN.
WB_VERB float warp_largest(float value) {
  // With the bits of negative floats flipped, they compare as integers.
  const int bits = __float_as_int(value);
  const int largest = warp_largest(u32(bits ^ (bits >> 31 | 1u << 31)));
  return __int_as_float(largest ^ (~largest >> 31 | 1u << 31));
}

}  // namespace wb
