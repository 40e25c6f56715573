// What an all-reduce or an MoE combine does with each sum: it stores it; or adds the residual and
// applies the RMS norm, perhaps into FP8.
//
// `Message` says which packs of which row a thread has in each step: see all_reduce/tiles.cuh and
// moe/returns.cuh. A thread reads only the packs that it writes, and reads them first, so either
// output may be an input.
//
// Compiled with T (the element), W (the weight's), O (the output's) and PACKS.
#pragma once
#include "device/approximate.cuh"
#include "device/quantize.cuh"

enum EpilogueKind { SUMS, NORM, STATIC_SCALE, ROW_SCALES, GROUP_SCALES };
enum ScaleGroup { GROUP_SIZE = 128 };

template <class Message>
class Epilogue {
  using Pack = wb::Pack;
  using Packs = typename Message::Packs;
  using Tile = typename Message::Tile;
  static constexpr int PER_PACK = wb::PER_PACK<T>, WEIGHT_PACKS = sizeof(W) / sizeof(T);

 public:
  struct Operands {
    Packs residual;
    Pack weight[PACKS][WEIGHT_PACKS];
    float scale;
  };

  // `scales` is read with STATIC_SCALE, and written with ROW_SCALES and GROUP_SCALES. `warps` is
  // as for ClusterSum.
  __device__ __forceinline__ Epilogue(const Message& message, int kind, const T* residual,
                                      const W* weight, O* out, T* residual_out, float* scales,
                                      float eps, float weight_bias, int warps = 0)
      : message(message),
        kind(kind),
        residual(residual),
        weight(weight),
        out(out),
        residual_out(residual_out),
        scales(scales),
        eps(eps),
        weight_bias(weight_bias),
        per_element(__fdividef(1.f, message.hidden)),
        cluster_sum(false, warps) {}

  // All threads call this once, best while their first loads are in flight.
  __device__ __forceinline__ void open() {
    if (kind != SUMS) cluster_sum.open();
  }

  // Apart from finish, so that these loads are in flight while the thread polls.
  __device__ __forceinline__ Operands load(const Tile& tile) const {
    Operands operands = {};
    if (kind == SUMS) return operands;
#pragma unroll
    for (int k = 0; k < PACKS; ++k) {
      operands.residual.at[k] =
          wb::load_pack(residual + tile.element[k], residual ? tile.count[k] : 0, message.aligned,
                        message.streamed);
#pragma unroll
      for (int w = 0; w < WEIGHT_PACKS; ++w) {
        const int skip = w * wb::PER_PACK<W>;
        operands.weight[k][w] =
            wb::load_pack(weight + tile.column[k] + skip, tile.count[k] - skip, message.aligned);
      }
    }
    if (kind == STATIC_SCALE) operands.scale = *scales;
    return operands;
  }

  // The whole cluster calls this together. Packs that the tile lacks are zero in `sums`.
  // `meanwhile` is other work, which is done where it delays the output least.
  template <class Meanwhile = wb::ClusterSum::Nothing>
  __device__ __forceinline__ void finish(int step, Packs& sums, const Operands& operands,
                                         Meanwhile meanwhile = {}) {
    const Tile tile = message.tile(step);
    if (kind == SUMS) return message.store(reinterpret_cast<T*>(out), tile, sums), meanwhile();
#pragma unroll
    for (int k = 0; k < PACKS; ++k) {
      // No sum is -0, so the zeros of an absent residual change nothing.
      sums.at[k] = wb::add_packs<T>(sums.at[k], operands.residual.at[k]);
      const wb::Floats<T> z = wb::to_floats<T>(sums.at[k]), gained = with_gains(z, operands, k);
      float even = 0.f, odd = 0.f;
#pragma unroll
      for (int e = 0; e < PER_PACK; e += 2) {
        even += z.at[e] * z.at[e], odd += z.at[e + 1] * z.at[e + 1];
        largest = fmaxf(largest, fmaxf(fabsf(gained.at[e]), fabsf(gained.at[e + 1])));
      }
      squares += even + odd;
    }
    const auto store_sums = [&]() WB_LAMBDA {
      message.store(residual_out, tile, sums);
      meanwhile();
    };
    if (tile.part < message.parts() - 1) return store_sums();

    const float factor = row_factor(step, tile, operands, store_sums);
    squares = largest = 0.f;
    normalise(step, tile, sums, operands, factor);
    // The row's earlier tiles come back from where this very thread stored them.
    for (int back = 1; back < message.parts(); ++back) {
      const Tile earlier = message.tile(step - back);
      normalise(step, earlier, message.load(residual_out, earlier), load(earlier), factor);
    }
  }

 private:
  const Message& message;
  const int kind;
  const T* const residual;
  const W* const weight;
  O* const out;
  T* const residual_out;
  float* const scales;
  const float eps, weight_bias, per_element;
  wb::ClusterSum cluster_sum;
  float squares = 0.f, largest = 0.f;  // of the row so far

  __device__ __forceinline__ wb::Floats<T> with_gains(wb::Floats<T> z, const Operands& operands,
                                                      int k) const {
#pragma unroll
    for (int e = 0; e < PER_PACK; ++e) {
      const wb::Floats<W> gains = wb::to_floats<W>(operands.weight[k][e / wb::PER_PACK<W>]);
      z.at[e] *= gains.at[e % wb::PER_PACK<W>] + weight_bias;
    }
    return z;
  }

  // One over the root mean square, and over any scale that the whole row has.
  template <class Meanwhile>
  __device__ __forceinline__ float row_factor(int step, const Tile& tile, const Operands& operands,
                                              Meanwhile meanwhile) {
    if (kind != ROW_SCALES) {
      const float inverse = rsqrtf(cluster_sum(squares, meanwhile) * per_element + eps);
      return kind == STATIC_SCALE ? inverse * wb::fast_reciprocal(operands.scale) : inverse;
    }
    const auto row = cluster_sum.with_largest(squares, largest, meanwhile);
    const float inverse = rsqrtf(row.sum * per_element + eps);
    const float scale = wb::scale_for(row.largest * inverse, wb::FP8_MAX);
    if (wb::thread_in_cluster() == 0 && tile.count[0] > 0) scales[message.row(step)] = scale;
    return inverse * wb::fast_reciprocal(scale);
  }

  // The whole warp calls this together. A group's packs are those of neighbouring lanes.
  __device__ __forceinline__ void scale_group(wb::Floats<T>& z, int row, int column,
                                              int count) const {
    float most = 0.f;
#pragma unroll
    for (int e = 0; e < PER_PACK; ++e) most = fmaxf(most, fabsf(z.at[e]));
#pragma unroll
    for (int distance = GROUP_SIZE / PER_PACK / 2; distance > 0; distance /= 2)
      most = fmaxf(most, __shfl_xor_sync(~0u, most, distance));
    const float scale = wb::scale_for(most, wb::FP8_MAX), inverse = wb::fast_reciprocal(scale);
    if (column % GROUP_SIZE == 0 && count > 0)
      scales[row * wb::ceil_div(message.hidden, int(GROUP_SIZE)) + column / GROUP_SIZE] = scale;
#pragma unroll
    for (int e = 0; e < PER_PACK; ++e) z.at[e] *= inverse;
  }

  __device__ __forceinline__ void normalise(int step, const Tile& tile, const Packs& sums,
                                            const Operands& operands, float factor) const {
#pragma unroll
    for (int k = 0; k < PACKS; ++k) {
      wb::Floats<T> z = with_gains(wb::to_floats<T>(sums.at[k]), operands, k);
#pragma unroll
      for (int e = 0; e < PER_PACK; ++e) z.at[e] *= factor;
      if (kind == GROUP_SCALES) scale_group(z, message.row(step), tile.column[k], tile.count[k]);
      store(out + tile.element[k], z, tile.count[k]);
    }
  }

  __device__ __forceinline__ void store(T* to, const wb::Floats<T>& z, int count) const {
    wb::store_pack(to, wb::to_pack(z), count, message.aligned, message.streamed);
  }

  __device__ __forceinline__ void store(wb::Fp8* to, const wb::Floats<T>& z, int count) const {
    struct alignas(PER_PACK) Words {
      wb::u32 at[PER_PACK / 4];
    } words;
#pragma unroll
    for (int w = 0; w < PER_PACK / 4; ++w) words.at[w] = wb::to_fp8x4(z.at + 4 * w);
    if (message.aligned && count > 0) *reinterpret_cast<Words*>(to) = words;
#pragma unroll
    for (int e = 0; e < PER_PACK; ++e)
      if (!message.aligned && e < count) to[e].bits = words.at[e / 4] >> e % 4 * 8;
  }
};
