// Tensor-core products of operands in registers, and the loads and conversions that feed them.
#pragma once
#include "device/quantize.cuh"

namespace wb {

// sums += a (16 x 16) times b (16 x 8), in 16-bit floats that lie in pairs. Lane 4g + t holds:
//   a      rows g, g + 8, g, g + 8, of which the first two have one pair and the others the next
//   b      those two pairs of column g
//   sums   columns 2t and 2t + 1 of row g, and then of row g + 8
template <class T>
WB_VERB void multiply_add(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1);

#define WB_MULTIPLY_ADD(T, type)                                                                   \
  template <>                                                                                      \
  WB_VERB void multiply_add<T>(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) { \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                     \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                               \
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));                                   \
  }
WB_MULTIPLY_ADD(__half, "f16")
WB_MULTIPLY_ADD(__nv_bfloat16, "bf16")
#undef WB_MULTIPLY_ADD

// The first or second pair of a word of FP8, exactly, as 16-bit floats.
template <class T>
WB_VERB u32 widen_fp8_pair(u32 word, int which);

template <>
WB_VERB u32 widen_fp8_pair<__half>(u32 word, int which) {
  const uint16_t pair = word >> 16 * which;
#ifdef WB_NATIVE_FP8
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(pair));
  return word;
#else
  return bit_cast<u32>(__float22half2_rn(from_fp8x2(pair)));
#endif
}

// No instruction does this. The fields move to their places, and a product mends the exponent's
// bias. NaN comes out as 480.
template <>
WB_VERB u32 widen_fp8_pair<__nv_bfloat16>(u32 word, int which) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(which ? 0xb3a2 : 0x9180));  // extends the signs
  asm("fma.rn.bf16x2 %0, %1, %2, %3;"
      : "=r"(word)
      : "r"(word << 4 & 0x87f087f0), "r"(0x7b807b80), "r"(0x80008000));  // x 2^120 - 0
  return word;
}

// A pack of a long row that is read once. It stays out of L1, and L2 fetches its whole line.
// Fetching 256 bytes is 5% slower on an H200.
WB_VERB void read_once(u32 (&words)[4], const void* from) {
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from));
}

// A load that the compiler leaves among those around it, and does not put off until its use.
WB_VERB float read_now(const float* from) {
  float value;
  asm volatile("ld.global.f32 %0, [%1];" : "=f"(value) : "l"(from));
  return value;
}

}  // namespace wb
