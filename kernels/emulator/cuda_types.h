// CUDA's vector types, half and bfloat16.
#pragma once

#define WB_VECTORS(name, T)                                                     \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct name##3 { T x, y, z; };                                                \
  struct alignas(sizeof(T) < 8 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  WB_VERB name##2 make_##name##2(T x, T y) { return {x, y}; }                   \
  WB_VERB name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }           \
  WB_VERB name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
WB_VECTORS(char, signed char)
WB_VECTORS(uchar, unsigned char)
WB_VECTORS(short, short)
WB_VECTORS(ushort, unsigned short)
WB_VECTORS(int, int)
WB_VECTORS(uint, unsigned)
WB_VECTORS(longlong, long long)
WB_VECTORS(ulonglong, unsigned long long)
WB_VECTORS(float, float)
WB_VECTORS(double, double)

// Both round to nearest even and give the one NaN that the GPU gives.
inline unsigned short wb_round_bfloat16(float value) {
  const unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
WB_VERB float wb_widen_bfloat16(unsigned short bits) {
  return __uint_as_float(unsigned(bits) << 16);
}

inline unsigned short wb_round_half(float value) {
  if (value != value) return 0x7fff;
  const unsigned sign = __float_as_uint(value) >> 16 & 0x8000, bits = __float_as_uint(fabsf(value));
  if (fabsf(value) >= 65520.f) return sign | 0x7c00;
  // Floats next to 0.5 are spaced like subnormal halves, so the addition rounds for us.
  if (fabsf(value) < 0x1p-14f)
    return sign | (__float_as_uint(fabsf(value) + 0.5f) - __float_as_uint(0.5f));
  return sign | (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}
inline float wb_widen_half(unsigned short bits) {
  const unsigned sign = (bits & 0x8000u) << 16, rest = (bits & 0x7fffu) << 13;
  if ((bits & 0x7c00) == 0x7c00) return __uint_as_float(sign | 0x7f800000 | rest);
  return __uint_as_float(sign | rest) * 0x1p112f;
}

#define WB_OPERATOR(Half, op)                                                            \
  WB_VERB Half operator op(Half a, Half b) { return float(a) op float(b); }              \
  WB_VERB Half& operator op## = (Half & a, Half b) { return a = a op b; }                \
  WB_VERB Half##2 operator op(Half##2 a, Half##2 b) { return {a.x op b.x, a.y op b.y}; } \
  WB_VERB Half##2 & operator op## = (Half##2 & a, Half##2 b) { return a = a op b; }

#define WB_HALF(Half, name)                                                                       \
  struct Half {                                                                                   \
    unsigned short bits;                                                                          \
    Half() = default;                                                                             \
    WB_VERB Half(float value) : bits(wb_round_##name(value)) {}                                   \
    WB_VERB operator float() const { return wb_widen_##name(bits); }                              \
  };                                                                                              \
  struct alignas(4) Half##2 { Half x, y; };                                                       \
  WB_OPERATOR(Half, +)                                                                            \
  WB_OPERATOR(Half, -)                                                                            \
  WB_OPERATOR(Half, *)                                                                            \
  WB_OPERATOR(Half, /)                                                                            \
  WB_VERB Half __float2##name(float value) { return value; }                                      \
  WB_VERB Half __float2##name##_rn(float value) { return value; }                                 \
  WB_VERB float __##name##2float(Half value) { return value; }                                    \
  WB_VERB Half##2 make_##name##2(Half x, Half y) { return {x, y}; }                               \
  WB_VERB Half##2 __floats2##name##2_rn(float x, float y) { return {x, y}; }                      \
  WB_VERB Half##2 __float22##name##2_rn(float2 pair) { return {pair.x, pair.y}; }                 \
  WB_VERB float2 __##name##22float2(Half##2 pair) { return {pair.x, pair.y}; }                    \
  WB_VERB unsigned short __##name##_as_ushort(Half value) { return value.bits; }                  \
  WB_VERB Half __ushort_as_##name(unsigned short bits) { return __builtin_bit_cast(Half, bits); } \
  WB_VERB float __low2float(Half##2 pair) { return pair.x; }                                      \
  WB_VERB float __high2float(Half##2 pair) { return pair.y; }                                     \
  WB_VERB Half __hadd(Half a, Half b) { return a + b; }                                           \
  WB_VERB Half __hsub(Half a, Half b) { return a - b; }                                           \
  WB_VERB Half __hmul(Half a, Half b) { return a * b; }                                           \
  WB_VERB Half __hfma(Half a, Half b, Half c) { return fmaf(a, b, c); }                           \
  WB_VERB Half __hmax(Half a, Half b) { return fmaxf(a, b); }                                     \
  WB_VERB Half __hmin(Half a, Half b) { return fminf(a, b); }                                     \
  WB_VERB Half##2 __hadd2(Half##2 a, Half##2 b) { return a + b; }                                 \
  WB_VERB Half##2 __hsub2(Half##2 a, Half##2 b) { return a - b; }                                 \
  WB_VERB Half##2 __hmul2(Half##2 a, Half##2 b) { return a * b; }
WB_HALF(__half, half)
WB_HALF(__nv_bfloat16, bfloat16)

using half = __half;
using half2 = __half2;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;
