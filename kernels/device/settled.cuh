// A small kernel's time is the instructions after its dependency wait. The assembler puts all
// arithmetic off until its first use, and fetches parameters again there; this stops it.
#pragma once
#include "device/platform.cuh"

namespace wb {

// `value`, of 4 or 8 bytes, worked out at this point and then kept in registers. All lanes of a
// warp call this together, and Launch::settle() follows.
template <class T>
WB_VERB T settled(T value) {
#ifdef WB_GENERIC
  return value;
#else
  if constexpr (sizeof(T) == 8) {
    const u64 bits = bit_cast<u64>(value);
    return bit_cast<T>(u64(settled(u32(bits >> 32))) << 32 | settled(u32(bits)));
  } else {
    // A lane shuffles with itself. The assembler keeps that unless it knows all lanes to be alike,
    // and it does not know that threadIdx.y is zero.
    u32 word = bit_cast<u32>(value) + threadIdx.y;
    asm volatile("shfl.sync.bfly.b32 %0, %0, 0, 31, 0xffffffff;" : "+r"(word));
    return bit_cast<T>(word);
  }
#endif
}

// For a tensor. Ask the original whether it is null.
template <class T>
WB_VERB T* settled(T* pointer) {
  return static_cast<T*>(__cvta_global_to_generic(settled(u64(pointer))));
}

}  // namespace wb
