// Sixteen bytes, the widest access that a thread makes, and its elements as floats.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "device/platform.cuh"

namespace wb {

struct alignas(16) Pack {
  u32 word[4];

  Pack() = default;
  WB_VERB Pack(u32 a, u32 b, u32 c, u32 d) : word{a, b, c, d} {}
  // Word by word, since NVRTC 13.0 can loop forever on copies of the struct as a whole. Memory
  // still sees one access.
  WB_VERB Pack(const Pack& other)
      : Pack(other.word[0], other.word[1], other.word[2], other.word[3]) {}
  WB_VERB Pack& operator=(const Pack& other) {
    const u32 a = other.word[0], b = other.word[1], c = other.word[2], d = other.word[3];
    word[0] = a, word[1] = b, word[2] = c, word[3] = d;
    return *this;
  }
};

template <class T>
constexpr int PER_PACK = sizeof(Pack) / sizeof(T);

template <class T>
struct Floats {
  float at[PER_PACK<T>];
};

namespace detail {

WB_VERB void widen(const float*, u32 word, float* to) { to[0] = __uint_as_float(word); }
WB_VERB void widen(const __nv_bfloat16*, u32 word, float* to) {
  to[0] = __uint_as_float(word << 16);
  to[1] = __uint_as_float(word & 0xffff0000u);
}
WB_VERB void widen(const __half*, u32 word, float* to) {
  const float2 pair = __half22float2(bit_cast<__half2>(word));
  to[0] = pair.x;
  to[1] = pair.y;
}

WB_VERB u32 narrow(const float*, const float* from) { return __float_as_uint(from[0]); }
WB_VERB u32 narrow(const __nv_bfloat16*, const float* from) {
  return bit_cast<u32>(__floats2bfloat162_rn(from[0], from[1]));
}
WB_VERB u32 narrow(const __half*, const float* from) {
  return bit_cast<u32>(__floats2half2_rn(from[0], from[1]));
}

WB_VERB u32 add(const float*, u32 a, u32 b) {
  return __float_as_uint(__uint_as_float(a) + __uint_as_float(b));
}
WB_VERB u32 add(const __nv_bfloat16*, u32 a, u32 b) {
  return bit_cast<u32>(__hadd2_rn(bit_cast<__nv_bfloat162>(a), bit_cast<__nv_bfloat162>(b)));
}
WB_VERB u32 add(const __half*, u32 a, u32 b) {
  return bit_cast<u32>(__hadd2_rn(bit_cast<__half2>(a), bit_cast<__half2>(b)));
}

template <int BYTES>
struct Unsigned;
template <>
struct Unsigned<1> {
  using type = uint8_t;
};
template <>
struct Unsigned<2> {
  using type = uint16_t;
};
template <>
struct Unsigned<4> {
  using type = u32;
};

}  // namespace detail

template <class T>
WB_VERB Floats<T> to_floats(const Pack& pack) {
  Floats<T> floats;
#pragma unroll
  for (int w = 0; w < 4; ++w)
    detail::widen((T*)nullptr, pack.word[w], floats.at + w * (4 / sizeof(T)));
  return floats;
}

// Rounds to nearest, ties to even.
template <class T>
WB_VERB Pack to_pack(const Floats<T>& floats) {
  Pack pack;
#pragma unroll
  for (int w = 0; w < 4; ++w)
    pack.word[w] = detail::narrow((T*)nullptr, floats.at + w * (4 / sizeof(T)));
  return pack;
}

// Element by element, rounded once.
template <class T>
WB_VERB Pack add_packs(const Pack& a, const Pack& b) {
  Pack sum;
#pragma unroll
  for (int w = 0; w < 4; ++w) sum.word[w] = detail::add((T*)nullptr, a.word[w], b.word[w]);
  return sum;
}

// A whole pack of a tensor, spelled out since the compiler often splits a copy into words. What is
// `streamed` is not needed again soon, and is the first to leave L2.
WB_VERB Pack read_pack(const void* from, bool streamed = false) {
  const uint4* const at = static_cast<const uint4*>(from);
  const uint4 words = streamed ? __ldcs(at) : *at;
  return {words.x, words.y, words.z, words.w};
}

WB_VERB void write_pack(void* to, const Pack& pack, bool streamed = false) {
  const uint4 words{pack.word[0], pack.word[1], pack.word[2], pack.word[3]};
  if (streamed) __stcs(static_cast<uint4*>(to), words);
  else __stwb(static_cast<uint4*>(to), words);
}

// The first `count` elements at `from`, padded with zeros. `whole` promises that a pack is either
// all there, at an aligned address, or not there at all. T has 1, 2 or 4 bytes.
template <class T>
WB_VERB Pack load_pack(const T* from, int count, bool whole, bool streamed = false) {
  Pack pack = {};
  if (whole) {
    if (count > 0) pack = read_pack(from, streamed);
    return pack;
  }
  const auto* bits = reinterpret_cast<const typename detail::Unsigned<sizeof(T)>::type*>(from);
#pragma unroll
  for (int i = 0; i < PER_PACK<T>; ++i)
    if (i < count) pack.word[i * sizeof(T) / 4] |= u32(bits[i]) << (i * sizeof(T) % 4 * 8);
  return pack;
}

template <class T>
WB_VERB void store_pack(T* to, const Pack& pack, int count, bool whole, bool streamed = false) {
  if (whole) {
    if (count > 0) write_pack(to, pack, streamed);
    return;
  }
  auto* bits = reinterpret_cast<typename detail::Unsigned<sizeof(T)>::type*>(to);
#pragma unroll
  for (int i = 0; i < PER_PACK<T>; ++i)
    if (i < count) bits[i] = pack.word[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8);
}

// Up to 16 bytes at any address, padded with zeros: one access if they allow it.
WB_VERB Pack load_bytes(const char* from, long count, bool streamed = false) {
  if (count >= 16 && u64(from) % 16 == 0) return read_pack(from, streamed);
  u64 low = 0, high = 0;
#pragma unroll 1
  for (int i = int(min(max(count, 0l), 16l)) - 1; i >= 0; --i) {
    high = high << 8 | low >> 56;
    low = low << 8 | uint8_t(from[i]);
  }
  return {u32(low), u32(low >> 32), u32(high), u32(high >> 32)};
}

WB_VERB void store_bytes(char* to, const Pack& pack, long count, bool streamed = false) {
  if (count >= 16 && u64(to) % 16 == 0) return write_pack(to, pack, streamed);
  u64 low = u64(pack.word[1]) << 32 | pack.word[0], high = u64(pack.word[3]) << 32 | pack.word[2];
#pragma unroll 1
  for (int i = 0; i < min(count, 16l); ++i) {
    to[i] = char(low);
    low = low >> 8 | high << 56;
    high >>= 8;
  }
}

}  // namespace wb
