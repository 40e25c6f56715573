// All-gather, broadcast and all-to-all of any size, through a small buffer in steps. A block works
// only with the blocks of the same index on its peers.
//
// Buffer on each rank:  row counts [source rank],  then [step % 2][block][source rank][run]
// In each step a block puts `runs` runs to every peer, meets them, and copies out what it got. A
// peer refills a slot two steps later, after a meeting that we came to with that slot copied out.
// Two ranks meet for as many steps as the longer of their two streams has, which both know.
#include "collectives/routes.cuh"
#include "collectives/runs.cuh"

constexpr int COUNT_PACKS = 64;

__global__ void __launch_bounds__(512, 2)
    move_staged(wb::Comm comm, wb::List<const char*> x, wb::List<char*> out,
                wb::List<long> row_bytes, int pattern, int root, wb::List<wb::u64> ends, int runs,
                bool streamed) {
  __shared__ int steps_with[64];
  const int size = comm.size(), rank = comm.rank();
  const Routes routes{pattern, root, rank, ends};
  const Tensors tensors{x, out, row_bytes};
  const auto buffer = comm.buffer<Pack>();
  const auto counts = buffer.as<long>();
  const auto slot = [&](int step, int source, int run) {
    return buffer +
           (COUNT_PACKS +
            (((step % 2 * gridDim.x + blockIdx.x) * size + source) * runs + run) * RUN_PACKS);
  };
  const auto find = [&](Rows rows, int step, int run) {
    return tensors.find(rows, (long(step) * gridDim.x + blockIdx.x) * runs + run, RUN_BYTES);
  };

  // Uneven splits are not in the call's signature, so block 0 tells each peer what to expect.
  const bool compares = pattern == UNEVEN && blockIdx.x == 0;
  for (int peer = threadIdx.x; peer < size; peer += blockDim.x) {
    const long longer =
        max(tensors.units(routes.to(peer), RUN_BYTES), tensors.units(routes.from(peer), RUN_BYTES));
    const long turns = wb::ceil_div<long>(longer, runs) - blockIdx.x;
    steps_with[peer] = max(int(wb::ceil_div<long>(max(turns, 0l), gridDim.x)), int(compares));
    if (compares) comm.store(peer, counts + rank, routes.to(peer).count);
  }
  __syncthreads();  // steps_with is whole before any thread reads it
  int steps = 0;
  for (int peer = 0; peer < size; ++peer) steps = max(steps, steps_with[peer]);

  for (int step = 0; step < steps; ++step) {
    wb::phase("put");
    for (int item = warp_index(); item < size * runs; item += warp_count()) {
      const int peer = (rank + 1 + item / runs) % size;
      const auto sent = find(routes.to(peer), step, item % runs);
      if (sent.bytes <= 0) continue;
      const char* from = x[sent.tensor] + sent.offset;
      char* own = out[sent.tensor] + find(routes.from(rank), step, item % runs).offset;
      if (peer == rank && own == from) continue;
      Run run(sent.bytes, streamed);
      run.load(from);
      if (peer == rank) run.store(own);
      else run.put(comm, peer, slot(step, rank, item % runs));
    }

    wb::phase("meet");
    comm.meet(step,
              [&](int peer) WB_LAMBDA { return step < steps_with[peer]; });  // puts have landed
    for (int peer = threadIdx.x; compares && step == 0 && peer < size; peer += blockDim.x)
      if (comm.load(counts + peer) != routes.from(peer).count) comm.disagree_with(peer);

    wb::phase("get");
    for (int item = warp_index(); item < (size - 1) * runs; item += warp_count()) {
      const int peer = (rank + 1 + item / runs) % size;
      const auto received = find(routes.from(peer), step, item % runs);
      if (received.bytes <= 0) continue;
      Run run(received.bytes, streamed);
      run.get(comm, slot(step, peer, item % runs));
      run.store(out[received.tensor] + received.offset);
    }
  }
}
