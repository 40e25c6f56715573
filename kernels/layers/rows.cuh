// A team of threads works on a row, and holds it in registers from one pass to the next.
// A team is up to 32 lanes of a warp, or else the whole block. workbench/layers/launch.py chooses.
#pragma once
#include "layers/arrays.cuh"

namespace wb::layers {

class Team {
 public:
  // `lanes` is a power of two, or 0 for the block.
  WB_VERB explicit Team(int lanes) : lanes(lanes) {}

  WB_VERB int size() const { return lanes ? lanes : blockDim.x; }
  WB_VERB int member() const { return lanes ? threadIdx.x % lanes : threadIdx.x; }

  // Calls work(row) for this team's rows. Teams of one block make the same number of calls, so a
  // row may be past the end. Without `strides`, the grid has a team for every row.
  template <class Work>
  WB_VERB void each_row(u32 rows, bool strides, const Work& work) {
    const u32 teams = lanes ? blockDim.x / lanes : 1, own = lanes ? threadIdx.x / lanes : 0;
    u32 first = blockIdx.x * teams;
    do {
      work(first + own);
      first += gridDim.x * teams;
    } while (strides && first < rows);
  }

  // All members get the same bits. Every thread of the block must make the call.
  WB_VERB float sum(float value) { return reduce(value, false); }
  WB_VERB float largest(float value) { return reduce(value, true); }

 private:
  int lanes;
  u32 round = 0;

  WB_VERB static float in_warp(float value, bool is_max, int width) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
      if (distance >= width) continue;
      const float other = __shfl_xor_sync(~0u, value, distance);
      value = is_max ? fmaxf(value, other) : value + other;
    }
    return value;
  }

  // Rounds alternate between two rows: a warp writes round n + 2 only after the barrier of round
  // n + 1, by when all have read round n.
  WB_OUTLINED float reduce(float value, bool is_max) {
    value = in_warp(value, is_max, lanes ? lanes : 32);
    if (lanes) return value;
    __shared__ float of_warps[2][16];
    float* row = of_warps[round++ % 2];
    if (threadIdx.x % 32 == 0) row[threadIdx.x / 32] = value;
    __syncthreads();  // every warp's part is written before any is read
    const int warp = threadIdx.x % 16;
    return in_warp(warp < blockDim.x / 32 ? row[warp] : is_max ? value : 0.f, is_max, 16);
  }
};

// Which chunks of a row are one thread's. A row that does not `fit` in the team's registers is read
// again in each pass.
class Row {
 public:
  Chunk values[MAX_ITEMS];

  WB_VERB Row(const Team& team, int width, int items, bool fits, bool whole)
      : own(team.member() * CHUNK),
        span(team.size() * CHUNK),
        width(width),
        items(items),
        fits(fits),
        whole(whole) {}

  WB_VERB int column(int item) const { return start + item * span + own; }
  WB_VERB int count(int item) const { return width - column(item); }
  WB_VERB bool has(int item, int element) const { return whole || element < count(item); }

  // This thread's chunks of the row of `array` that starts at `first`.
  WB_VERB void fetch(const Array& array, Bits (&bits)[MAX_ITEMS], long first) const {
    if (array)
      each_item(items, [&](int i) WB_LAMBDA { array.fetch(bits[i], first + column(i), count(i)); });
  }

  // values[i][j] = function(values[i][j], the array's element), for an array that is there.
  template <class Function>
  WB_VERB void combine(int item, const Array& array, const Bits& bits, const Function& function) {
    if (!array) return;
    Chunk other;
    array.widen(bits, other);
    each_element([&](int j) WB_LAMBDA { values[item][j] = function(values[item][j], other[j]); });
  }

  // Calls visit(item) on every chunk, after load() has filled `values` if they are not held.
  template <class Load, class Visit>
  WB_VERB void pass(const Load& load, const Visit& visit) {
    start = 0;
    do {
      if (!held) load();
      each_item(items, [&](int i) WB_LAMBDA {
        if (count(i) > 0) visit(i);
      });
    } while (!fits && (start += items * span) < width);
    held = fits;
  }

  WB_VERB float largest_magnitude(int item, float so_far) const {
    each_element([&](int j) WB_LAMBDA {
      if (has(item, j)) so_far = fmaxf(so_far, fabsf(values[item][j]));
    });
    return so_far;
  }

  WB_VERB void store(int item, const Array& out, long first, float factor = 1.f) const {
    Chunk scaled;
    each_element([&](int j) WB_LAMBDA { scaled[j] = values[item][j] * factor; });
    out.store(scaled, first + column(item), count(item));
  }

 private:
  int own, span, width, items, start = 0;
  bool fits, whole, held = false;
};

}  // namespace wb::layers
