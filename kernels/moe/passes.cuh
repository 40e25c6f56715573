// Numbers the passes over experts' matrices. A pass takes up to `height` rows of one expert, and an
// expert without rows has none. An item is one pass over one span of a matrix's lines.
#pragma once

class Passes {
 public:
  struct Item {
    int expert, first_row, rows, span;
  };

  // The whole block makes it. Without `offsets`, expert 0 has all the `rows`. `notes` is shared
  // memory for 2 x (experts + 1) integers.
  __device__ __forceinline__ Passes(const int* offsets, int experts, int rows, int height,
                                    int* notes)
      : starts(notes), before(notes + experts + 1), experts(experts), height(height) {
    for (int expert = threadIdx.x; expert <= experts; expert += blockDim.x)
      starts[expert] = offsets ? offsets[expert] : expert * rows;
    __syncthreads();  // every start is there before its neighbour is counted
    if (threadIdx.x < 32) number();
    __syncthreads();  // and the passes are numbered before any is looked up
  }

  __device__ __forceinline__ int count() const { return before[experts]; }

  // The whole warp asks for one item. Each vote narrows the experts down to a 32nd. The passes over
  // a span are neighbours, so that a busy expert's matrix comes from memory only once.
  __device__ __forceinline__ Item find(unsigned item, unsigned spans) const {
    int expert = 0;
    for (int left = experts; left > 1;) {
      left = wb::ceil_div(left, 32);
      const int probed = min(expert + int(threadIdx.x % 32) * left, experts);
      expert += (__popc(__ballot_sync(~0u, before[probed] <= item / spans)) - 1) * left;
    }
    const unsigned own = item - before[expert] * spans,
                   passes = before[expert + 1] - before[expert];
    const int span = passes > 1 ? own / passes : own;
    const int first_row = starts[expert] + (own - span * passes) * height;
    return {expert, first_row, min(starts[expert + 1] - first_row, height), span};
  }

 private:
  int *const starts, *const before;  // by expert: its first row, and the earlier experts' passes
  const int experts, height;

  // Each lane takes a run of experts.
  __device__ __forceinline__ void number() const {
    const int lane = threadIdx.x, run = wb::ceil_div(experts, 32);
    const int first = min(lane * run, experts), last = min(first + run, experts);
    const auto passes_of = [&](int expert) WB_LAMBDA {
      return wb::ceil_div<unsigned>(starts[expert + 1] - starts[expert], height);
    };
    int own = 0;
    for (int expert = first; expert < last; ++expert) own += passes_of(expert);
    int total = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(~0u, total, distance);
      if (lane >= distance) total += earlier;
    }
    if (lane == 31) before[experts] = total;
    total -= own;
    for (int expert = first; expert < last; ++expert)
      before[expert] = total, total += passes_of(expert);
  }
};
