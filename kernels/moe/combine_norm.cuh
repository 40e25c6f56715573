// What a combine may do with its sums: add a shared expert's output and the residual, rounding
// after each, and apply an RMS norm.
//
// A cluster takes a token at a time, in `depth` steps; most rows need one. A thread reads only the
// packs that it writes, and reads them first, so either output may be either input.
#pragma once
#include "moe/slot.cuh"

struct CombineNorm {
  const Pack *shared, *residual, *weight;
  Pack *out, *residual_out;
  float eps, weight_bias;
  bool wide_weight;  // float32, where T is narrower
  int packs, token_units, depth;

  wb::ClusterSum cluster_sum{depth > 0};
  float squares = 0.f;

  struct Gains {
    Pack low, high;
  };

  // The unit that one of the grid's `warps` adds in a step. A cluster's warps get the same token.
  __device__ __forceinline__ unsigned unit_of(unsigned step, unsigned warp, unsigned warps) const {
    if (depth <= 1) return step * warps + warp;
    const unsigned team = token_units / depth;
    return (step / depth * warps + warp - warp % team) * depth + step % depth * team + warp % team;
  }

  // The whole cluster calls this together. `add_up()` waits for the pack's parts and sums them.
  template <class AddUp>
  __device__ __forceinline__ void finish(int step, int token, int pack, AddUp add_up) {
    const long row = long(token) * packs;
    const bool is_last = step % depth == depth - 1;
    Pack z = {};
    Gains gains = {};
    if (pack < packs) {
      // These loads are in flight while the thread polls.
      Pack from_shared = {}, from_residual = {};
      if (shared) from_shared = wb::read_pack(shared + row + pack);
      if (residual) from_residual = wb::read_pack(residual + row + pack);
      if (is_last) gains = load_gains(pack);
      z = wb::add_packs<T>(wb::add_packs<T>(add_up(), from_shared), from_residual);
      wb::write_pack(residual_out + row + pack, z);
    }
    const wb::Floats<T> values = wb::to_floats<T>(z);
#pragma unroll
    for (const float value : values.at) squares += value * value;
    if (!is_last) return;

    const float scale = rsqrtf(cluster_sum(squares) * (1.f / (packs * wb::PER_PACK<T>)) + eps);
    squares = 0.f;
    if (pack < packs) wb::write_pack(out + row + pack, normalise(z, gains, scale));
    // The row's earlier packs come back from where this very thread stored them.
    for (int back = 1; back < depth; ++back) {
      const int earlier = pack - back * (token_units / depth * 32);
      if (earlier < packs)
        out[row + earlier] = normalise(residual_out[row + earlier], load_gains(earlier), scale);
    }
  }

  __device__ __forceinline__ Gains load_gains(int pack) const {
    if (wide_weight)
      return {wb::read_pack(weight + 2 * pack), wb::read_pack(weight + 2 * pack + 1)};
    return {wb::read_pack(weight + pack), Pack{}};
  }

  __device__ __forceinline__ Pack normalise(const Pack& z, const Gains& gains, float scale) const {
    wb::Floats<T> values = wb::to_floats<T>(z);
    const wb::Floats<T> narrow = wb::to_floats<T>(gains.low);
#pragma unroll
    for (int e = 0; e < wb::PER_PACK<T>; ++e) {
      const float wide = __uint_as_float(e < 4 ? gains.low.word[e % 4] : gains.high.word[e % 4]);
      values.at[e] = values.at[e] * scale * ((wide_weight ? wide : narrow.at[e]) + weight_bias);
    }
    return wb::to_pack(values);
  }
};
