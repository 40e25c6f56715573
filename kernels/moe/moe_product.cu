// Multiplies a few rows by their experts' matrices, which it streams from memory once.
//
// A matrix's lines are the 16 rows of a tensor-core product, and up to 8 of the expert's rows its
// columns. With a gate, 8 lines of the gate and the same 8 of the up projection make the 16, so
// that the activation needs no other lane. A lane's pack goes to the tensor core as it was loaded:
// the order within a dot product is free, as long as both operands have the same one.
//
// A team of `split` warps shares each dot product, in rounds of IN_FLIGHT packs a lane. The teams
// of a block take neighbouring lines in one pass (passes.cuh), and so find its rows in L1.
//
// Compiled with X (the rows' element), W (the matrices'), O (the output's and the bias's) and T
// (what the tensor core multiplies), and with IN_FLIGHT and TILES. X and W are T, or FP8 with a
// scale for each 128 of a row and each 128 x 128 of a matrix.
#include "device/matrix.cuh"
#include "layers/activation.cuh"
#include "moe/passes.cuh"

enum Gating { UNGATED, GATED, INPUTS, ACTIVATED, GPT_OSS };  // the last three clamp
enum Sizes { TILE_ROWS = 8, SCALE_BLOCK = 128 };

using wb::u32;
constexpr int PER_LANE = wb::PER_PACK<W>, STEP = 4 * PER_LANE, ROUND = IN_FLIGHT * STEP;
constexpr int X_WORDS = PER_LANE * sizeof(X) / 4;
constexpr bool SCALED = sizeof(X) == 1 || sizeof(W) == 1;

template <class E>
__device__ __forceinline__ u32 pair_of(const u32* words, int index) {
  return sizeof(E) == 1 ? wb::widen_fp8_pair<T>(words[index / 2], index % 2) : words[index];
}

__device__ __forceinline__ void read_words(u32 (&words)[X_WORDS], const X* from) {
  if constexpr (X_WORDS == 2) {
    const uint2 both = *reinterpret_cast<const uint2*>(from);
    words[0] = both.x, words[1] = both.y;
  }
#pragma unroll
  for (int p = 0; p < X_WORDS / 4; ++p) {
    const wb::Pack pack = wb::read_pack(reinterpret_cast<const wb::Pack*>(from) + p);
#pragma unroll
    for (int w = 0; w < 4; ++w) words[4 * p + w] = pack.word[w];
  }
}

// A lane's part in the product of 16 lines with a pass's rows. Lines and rows that do not exist
// repeat the last one, and their sums are dropped.
struct Product {
  const X* x;  // the pass's first row
  const float* x_scales;
  const W* lines[2];
  const float* line_scales[2];
  int rows, inputs;
  float sums[TILES][4] = {};

  __device__ __forceinline__ void add_round(int start) {
    const int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    const int own = start + member * PER_LANE;
    const auto has = [&](int step)
                         WB_LAMBDA { return inputs % ROUND == 0 || own + step * STEP < inputs; };
    const int blocks = wb::ceil_div<int>(inputs, SCALE_BLOCK);
    const auto block = [&](int step) WB_LAMBDA {
      return min(int(unsigned(start + step * STEP) / SCALE_BLOCK), blocks - 1);
    };
    const auto ends_block = [](int step) { return SCALED && (step + 1) * STEP % SCALE_BLOCK == 0; };
    u32 held[2][IN_FLIGHT][4] = {};
    float of_lines[2][IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < 2 * IN_FLIGHT; ++i) {
      const int line = i % 2, step = i / 2;
      if (has(step)) wb::read_once(held[line][step], lines[line] + own + step * STEP);
      if (ends_block(step))
        of_lines[line][step] = sizeof(W) == 1 ? wb::read_now(line_scales[line] + block(step)) : 1.f;
    }
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      if (tile > 0 && tile * TILE_ROWS >= rows) break;
      const auto row = [&](int at) WB_LAMBDA { return min(tile * TILE_ROWS + at, rows - 1); };
      u32 values[IN_FLIGHT][X_WORDS] = {};
      float of_rows[2][IN_FLIGHT], unscaled[4] = {};
#pragma unroll
      for (int step = 0; step < IN_FLIGHT; ++step) {
        if (has(step)) read_words(values[step], x + row(group) * inputs + own + step * STEP);
#pragma unroll
        for (int i = 0; ends_block(step) && i < 2; ++i) {
          const float* const scale = x_scales + row(2 * member + i) * blocks + block(step);
          of_rows[i][step] = sizeof(X) == 1 ? wb::read_now(scale) : 1.f;
        }
      }
#pragma unroll
      for (int step = 0; step < IN_FLIGHT; ++step) {
#pragma unroll
        for (int p = 0; p < PER_LANE / 2; p += 2)
          wb::multiply_add<T>(SCALED ? unscaled : sums[tile], pair_of<W>(held[0][step], p),
                              pair_of<W>(held[1][step], p), pair_of<W>(held[0][step], p + 1),
                              pair_of<W>(held[1][step], p + 1), pair_of<X>(values[step], p),
                              pair_of<X>(values[step], p + 1));
#pragma unroll
        for (int i = 0; ends_block(step) && i < 4; ++i) {
          sums[tile][i] += unscaled[i] * (of_lines[i / 2][step] * of_rows[i % 2][step]);
          unscaled[i] = 0.f;
        }
      }
    }
  }

  // The whole block calls this. A team's first warp ends up with the team's sums.
  __device__ __forceinline__ void add_up_team(float4* parts, int split) {
    const bool leads = threadIdx.x / 32 % split == 0;
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
      if (!leads)
        parts[tile * blockDim.x + threadIdx.x] = {sums[tile][0], sums[tile][1], sums[tile][2],
                                                  sums[tile][3]};
    __syncthreads();  // the parts are written before they are added
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      for (int warp = 1; leads && tile * TILE_ROWS < rows && warp < split; ++warp) {
        const float4 part = parts[tile * blockDim.x + threadIdx.x + 32 * warp];
        sums[tile][0] += part.x, sums[tile][1] += part.y;
        sums[tile][2] += part.z, sums[tile][3] += part.w;
      }
    }
  }
};

// As ModelShape describes it. Unlike fminf, these comparisons keep a NaN.
__device__ __forceinline__ float gated(int gating, int function, float gate, float up, float limit,
                                       float slope) {
  if (gating == GATED) return activate(function, gate) * up;
  const auto capped = [&](float value) WB_LAMBDA { return value > limit ? limit : value; };
  up = -capped(-capped(up));
  if (gating == ACTIVATED) return capped(activate(function, gate)) * up;
  gate = capped(gate);
  return gating == INPUTS ? activate(function, gate) * up : (up + 1) * gate * sigmoid(slope * gate);
}

// Expert e has the rows from offsets[e] to offsets[e + 1]. `row_weights` scale the rows of x.
__global__ void __launch_bounds__(WB_THREADS, WB_RESIDENT)
    moe_product(const X* x, const float* x_scales, const float* row_weights, const int* offsets,
                const W* matrices, const float* scales, const O* bias, O* out, int rows,
                int experts, float limit, float slope, wb::Constant<int> inputs,
                wb::Constant<int> outputs, wb::Constant<int> function, wb::Constant<int> gating,
                wb::Constant<int> split, wb::Constant<int> teams) {
  extern __shared__ float4 parts[];  // [turn % 2][tile][thread], then the passes' notes
  const int part_count = split > 1 ? TILES * blockDim.x : 0;
  const Passes passes(offsets, experts, rows, TILES * TILE_ROWS,
                      reinterpret_cast<int*>(parts + 2 * part_count));
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const int width = gating == UNGATED ? 16 : 8, lines = outputs * 16 / width;
  const int blocks = wb::ceil_div<int>(inputs, SCALE_BLOCK);
  const unsigned spans = wb::ceil_div(outputs, width * teams), items = passes.count() * spans;

  for (unsigned item = blockIdx.x, turn = 0; item < items; item += gridDim.x, ++turn) {
    const Passes::Item pass = passes.find(item, spans);
    const int column = (pass.span * teams + warp / split) * width + group;
    const int own_lines[2] = {min(column, outputs - 1), gating == UNGATED
                                                            ? min(column + 8, outputs - 1)
                                                            : min(column, outputs - 1) + outputs};
    Product product{x + long(pass.first_row) * inputs, x_scales + long(pass.first_row) * blocks};
    product.rows = pass.rows, product.inputs = inputs;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int band = pass.expert * wb::ceil_div<int>(lines, SCALE_BLOCK);
      product.lines[i] = matrices + (long(pass.expert) * lines + own_lines[i]) * inputs;
      product.line_scales[i] = scales + (band + own_lines[i] / SCALE_BLOCK) * blocks;
    }
#pragma unroll 1
    for (int start = warp % split * ROUND; start < inputs; start += split * ROUND)
      product.add_round(start);
    // The next turn's barrier comes between reading these parts and writing them again.
    if (split > 1) product.add_up_team(parts + turn % 2 * part_count, split);
    if (warp % split != 0 || column >= outputs) continue;

#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      const int in_pass = i / 2 * TILE_ROWS + 2 * member + i % 2;
      if (in_pass >= pass.rows) continue;
      const long row = pass.first_row + in_pass;
      float both[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        both[half] = product.sums[i / 2][2 * half + i % 2] * (row_weights ? row_weights[row] : 1.f);
        if (bias) both[half] += float(bias[long(pass.expert) * lines + own_lines[half]]);
      }
      O* const to = out + row * outputs + column;
      if (gating != UNGATED) {
        *to = O(gated(gating, function, both[0], both[1], limit, slope));
      } else {
        *to = O(activate(function, both[0]));
        if (column + 8 < outputs) to[8] = O(activate(function, both[1]));
      }
    }
  }
}
