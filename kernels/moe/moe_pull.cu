// MoE combine of rows that the experts left where the dispatch put them: each rank reads its
// tokens' parts from its peers' slots, and adds them in rank order, as moe_combine.cu does.
//
// No part is copied on the way, which in a large exchange is worth one more wait for the peers.
#include "moe/slot.cuh"

constexpr int BATCH = WB_RANKS < 8 ? WB_RANKS : 8;
constexpr int DEPTH = 8 / BATCH;  // the packs of a token that a lane takes at once

// The whole block numbers this rank's rows at each peer, as the dispatch did.
__device__ __forceinline__ void number_rows(Chunk* chunks, const wb::u32* targets, int tokens,
                                            int size) {
  const int count = wb::ceil_div(tokens, 32) * size;
  for (int i = threadIdx.x; i < count; i += blockDim.x) chunks[i] = {targets[i], 0};
  __syncthreads();  // every chunk is there before any is counted
  for (int peer = threadIdx.x; peer < size; peer += blockDim.x)
    for (int i = size + peer, before = 0; i < count; i += size)
      chunks[i].before = before += __popc(chunks[i - size].going);
}

// `values` is the offset of this rank's rows in every slot, and `targets` is as the dispatch left
// it.
__global__ void __launch_bounds__(256, 4)
    moe_pull(wb::Comm comm, Pack* out, const wb::u32* targets, long values, int tokens,
             wb::Constant<int> packs) {
  extern __shared__ Chunk chunks[];  // [chunk of tokens][rank]
  const int size = comm.size(), warps = gridDim.x * blockDim.x / 32;
  const unsigned pieces = wb::ceil_div(packs, 32 * DEPTH);
  const auto rows = (comm.registered<char>() + values).as<Pack>();
  number_rows(chunks, targets, tokens, size);
  comm.wait_for_entries();  // the peers' experts, and the numbering, come before our reads

  wb::phase("add");
  for (int piece = threadIdx.x / 32 * gridDim.x + blockIdx.x; piece < tokens * pieces;
       piece += warps) {
    const int token = piece / pieces, first = piece % pieces * 32 * DEPTH + threadIdx.x % 32;
    wb::Floats<T> sums[DEPTH] = {};
    for (int base = 0; base < size; base += BATCH) {
      Pack parts[BATCH][DEPTH] = {};  // zeros change no sum that starts from +0
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int peer = base + i;
        const long row = peer < size ? chunks[token / 32 * size + peer].row_of(token) : -1;
#pragma unroll
        for (int d = 0, pack = first; d < DEPTH; ++d, pack += 32)
          if (row >= 0 && pack < packs) parts[i][d] = comm.load(peer, rows + (row * packs + pack));
      }
#pragma unroll
      for (int i = 0; i < BATCH * DEPTH; ++i) {
        const wb::Floats<T> part = wb::to_floats<T>(parts[i / DEPTH][i % DEPTH]);
#pragma unroll
        for (int e = 0; e < wb::PER_PACK<T>; ++e) sums[i % DEPTH].at[e] += part.at[e];
      }
    }
#pragma unroll
    for (int d = 0, pack = first; d < DEPTH; ++d, pack += 32)
      if (pack < packs) wb::write_pack(out + (long(token) * packs + pack), wb::to_pack(sums[d]));
  }
  wb::phase("barrier");
  // The peers' reads come before whatever frees or overwrites our slot. That is a later launch, so
  // the end of this one does the acquiring.
  comm.signal_peers();
  for (int peer = threadIdx.x; peer < size; peer += blockDim.x)
    if (peer != comm.rank()) comm.wait_for_flag<wb::Order::relaxed>(peer);
}
