// Gives every received (row, choice) its place among the rows that are packed by local expert, in
// the order of expert, source, row and choice. A block takes an expert, and a warp a span of ids.

constexpr int DEPTH = 8;  // loads in flight

__global__ void __launch_bounds__(1024, 1)
    moe_sort(const int* ids, int* places, int* offsets, int count, int first_expert) {
  __shared__ int2 found[32];  // by warp: ids of lower experts here, and of this one
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const int span = wb::ceil_div(count, 32 * warps) * 32, end = min((warp + 1) * span, count);
  const wb::u32 expert = blockIdx.x;
  // Ids of other ranks' experts, and -1, become too large.
  const auto scan = [&](auto visit) WB_LAMBDA {
    for (int base = warp * span; base < end; base += 32 * DEPTH) {
      wb::u32 local[DEPTH];
#pragma unroll
      for (int d = 0, i = base + lane; d < DEPTH; ++d, i += 32)
        local[d] = (i < end ? ids[i] : -1) - first_expert;
#pragma unroll
      for (int d = 0; d < DEPTH; ++d)
        if (base + 32 * d < end) visit(local[d], base + 32 * d + lane);
    }
  };

  int lower = 0, equal = 0;
  scan([&](wb::u32 local, int) WB_LAMBDA {
    lower += __popc(__ballot_sync(~0u, local < expert));
    equal += __popc(__ballot_sync(~0u, local == expert));
  });
  if (lane == 0) found[warp] = int2{lower, equal};
  __syncthreads();  // every warp's counts are written before they are added
  int next = 0, last = 0;
  for (int other = 0; other < warps; ++other) {
    next += found[other].x + (other < warp ? found[other].y : 0);
    last += found[other].x + found[other].y;
  }
  if (threadIdx.x == 0) offsets[expert + 1] = last;

  scan([&](wb::u32 local, int i) WB_LAMBDA {
    const wb::u32 own = __ballot_sync(~0u, local == expert);
    if (local == expert) places[i] = next + __popc(own & ((1u << lane) - 1));
    else if (expert == 0 && local >= gridDim.x && i < end) places[i] = -1;
    next += __popc(own);
  });
}
