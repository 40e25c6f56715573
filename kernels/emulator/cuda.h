// CUDA C++ for a host compiler. It includes no standard header, which keeps a compile short.
// workbench/runtime/cpu/dialect.py rewrites __shared__ and refuses what is missing here.
#pragma once
#include "emulator/abi.h"

#define WB_VERB inline __attribute__((always_inline))
#define WB_LAMBDA __attribute__((always_inline))
#define WB_COLD inline __attribute__((noinline, no_sanitize("thread")))
#define WB_UNWATCHED WB_COLD

#define __device__
#define __host__
#define __constant__ const
#define __forceinline__ WB_VERB
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((void)0)

using size_t = decltype(sizeof 0);
using ptrdiff_t = long;

#include "emulator/cuda_math.h"
#include "emulator/cuda_types.h"

#define threadIdx (uint3{wb_index(WB_THREAD), 0, 0})
#define blockIdx (uint3{wb_index(WB_BLOCK), 0, wb_index(WB_LOCAL_RANK)})
#define blockDim (uint3{wb_index(WB_THREADS), 1, 1})
#define gridDim (uint3{wb_index(WB_BLOCKS), 1, 1})
constexpr int warpSize = 32;

extern "C" int printf(const char*, ...);
#define memcpy wb_memcpy
#define memset wb_memset
#define assert(condition) ((condition) ? (void)0 : wb_trap("failed assert(" #condition ")"))
WB_VERB void __trap() { wb_trap("called __trap()"); }
WB_VERB void __nanosleep(unsigned) { wb_yield(); }
WB_VERB long long clock64() { return wb_now(); }

WB_VERB void __syncthreads() { wb_sync_block(0); }
WB_VERB int __syncthreads_count(int vote) { return wb_sync_block(vote != 0); }
WB_VERB int __syncthreads_or(int vote) { return wb_sync_block(vote != 0) != 0; }
WB_VERB int __syncthreads_and(int vote) { return wb_sync_block(vote == 0) == 0; }
WB_VERB void __syncwarp(unsigned mask = ~0u) { wb_sync_warp(mask); }
WB_VERB void __threadfence_block() { wb_fence(false); }
WB_VERB void __threadfence() { wb_fence(false); }
WB_VERB void __threadfence_system() { wb_fence(true); }

template <class T>
WB_VERB T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  static_assert(sizeof(T) <= 8, "a shuffle moves at most 8 bytes");
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = wb_shuffle(mask, bits, (threadIdx.x % 32 & -width) | (source & (width - 1)), nullptr);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}
template <class T>
WB_VERB T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
  const int lane = threadIdx.x % 32, source = lane ^ flip;
  return __shfl_sync(mask, value, source > (lane | (width - 1)) ? lane : source);
}
template <class T>
WB_VERB T __shfl_down_sync(unsigned mask, T value, unsigned by, int width = 32) {
  const unsigned lane = threadIdx.x % width;
  return __shfl_sync(mask, value, lane + by < unsigned(width) ? lane + by : lane, width);
}
template <class T>
WB_VERB T __shfl_up_sync(unsigned mask, T value, unsigned by, int width = 32) {
  const unsigned lane = threadIdx.x % width;
  return __shfl_sync(mask, value, lane >= by ? lane - by : lane, width);
}
WB_VERB unsigned __ballot_sync(unsigned mask, int vote) {
  unsigned ballot;
  wb_shuffle(mask, vote != 0, threadIdx.x % 32, &ballot);
  return ballot;
}
WB_VERB int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
WB_VERB int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

template <class T>
WB_VERB T __ldg(const T* from) {
  return *from;
}
template <class T>
WB_VERB T __ldcg(const T* from) {
  return *from;
}
template <class T>
WB_VERB T __ldcs(const T* from) {
  return *from;
}
template <class T>
WB_VERB void __stcg(T* to, T value) {
  *to = value;
}
template <class T>
WB_VERB void __stcs(T* to, T value) {
  *to = value;
}

// Fibers switch only inside the emulator's calls, so an uninstrumented update is atomic.
template <class T, class Update>
WB_COLD T wb_apply(T* address, T operand, T compare, Update update) {
  const T old = *address;
  *address = update(old, operand, compare);
  return old;
}
template <class T>
struct wb_same {
  using type = T;
};

#define WB_ATOMIC(name, result)                                                              \
  template <class T>                                                                         \
  WB_VERB T name(T* address, typename wb_same<T>::type operand) {                            \
    wb_before_atomic(address, sizeof(T));                                                    \
    return wb_apply(address, operand, operand, [](T old, T value, T) { return T(result); }); \
  }
WB_ATOMIC(atomicAdd, old + value)
WB_ATOMIC(atomicSub, old - value)
WB_ATOMIC(atomicExch, value)
WB_ATOMIC(atomicMin, value < old ? value : old)
WB_ATOMIC(atomicMax, value > old ? value : old)
WB_ATOMIC(atomicAnd, old& value)
WB_ATOMIC(atomicOr, old | value)
WB_ATOMIC(atomicXor, old ^ value)
WB_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
WB_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)

template <class T>
WB_VERB T atomicCAS(T* address, typename wb_same<T>::type compare,
                    typename wb_same<T>::type operand) {
  wb_before_atomic(address, sizeof(T));
  return wb_apply(address, operand, compare,
                  [](T old, T value, T wanted) { return old == wanted ? value : old; });
}
