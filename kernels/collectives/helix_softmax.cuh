// Merges the ranks' partial attention outputs, eight ranks at a time.
//
// A thread has one pack of one entry. Each `team` neighbouring lanes (8, 16 or 32) share an entry,
// and the first eight of them bring the statistics of one rank each.
#pragma once
#include "collectives/helix_fields.cuh"

constexpr int BATCH = 8;
constexpr int MAX_SUM = 0, LSE2 = 2;  // 1 is a log-sum-exp in base e
constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

__device__ __forceinline__ float minus_infinity() { return __uint_as_float(0xff800000u); }

// A thread's part of a step. Rows are padded to whole teams.
struct Task {
  unsigned entry;
  int pack, member;
  bool in_entry, in_row;

  __device__ __forceinline__ Task(int step, int entries, int packs, int team) {
    const unsigned index = (step * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
    const unsigned padded = wb::ceil_div(packs, team) * team;
    entry = index / padded, pack = index % padded, member = threadIdx.x % team;
    in_entry = entry < unsigned(entries), in_row = in_entry && pack < packs;
  }
};

// A maximum and a sum, in a pack.
__device__ __forceinline__ Pack load_statistics(const char* row, int kind) {
  const wb::u32* words = reinterpret_cast<const wb::u32*>(row);
  return {words[0], kind == MAX_SUM ? words[1] : __float_as_uint(1.f), 0, 0};
}

class Merger {
 public:
  __device__ __forceinline__ Merger(int kind, int team) : kind(kind), team(team) {}

  // All lanes call this. Those that do not `bring` statistics may pass anything for them.
  __device__ __forceinline__ void add(const Pack* partials, int count, const Pack& statistics,
                                      bool brings) {
    const float m = __uint_as_float(statistics.word[0]), l = __uint_as_float(statistics.word[1]);
    // FlashAttention marks a row without keys with plus infinity.
    const bool has_keys = brings && l != 0.f && fabsf(m) != -minus_infinity();
    float new_most = fmaxf(most, has_keys ? m : minus_infinity());
#pragma unroll
    for (int distance = 1; distance < BATCH; distance *= 2)
      if (distance < count) new_most = fmaxf(new_most, __shfl_xor_sync(~0u, new_most, distance));
    new_most = __shfl_sync(~0u, new_most, 0, team);
    const float own = has_keys ? l * power(m - new_most) : 0.f;
    const float earlier = total != 0.f ? total * power(most - new_most) : 0.f;
    float weights[BATCH];
    most = new_most, total = earlier;
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (i < count) total += weights[i] = __shfl_sync(~0u, own, i, team);

    // Weights that sum to 1 cannot overflow the outputs' range.
    const float inverse = total != 0.f ? 1.f / total : 0.f;
#pragma unroll
    for (int e = 0; e < wb::PER_PACK<T>; ++e) merged.at[e] *= earlier * inverse;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (i >= count || weights[i] == 0.f) continue;  // skipped, since its output may be NaN
      const wb::Floats<T> partial = wb::to_floats<T>(partials[i]);
#pragma unroll
      for (int e = 0; e < wb::PER_PACK<T>; ++e)
        merged.at[e] = fmaf(weights[i] * inverse, partial.at[e], merged.at[e]);
    }
  }

  __device__ __forceinline__ void store(const Task& task, char* row, float* lse) const {
    if (task.in_row) reinterpret_cast<Pack*>(row)[task.pack] = wb::to_pack(merged);
    if (lse && task.in_entry && task.pack == 0)
      lse[task.entry] = most + log2f(total) * (kind == LSE2 ? 1.f : LN_2);
  }

 private:
  const int kind, team;
  float most = minus_infinity(), total = 0.f;
  wb::Floats<T> merged = {};

  __device__ __forceinline__ float power(float exponent) const {
    return exp2f(kind == LSE2 ? exponent : exponent * LOG2_E);
  }
};
