// All-gather, broadcast and all-to-all of any size, in fenced steps (protocols/fenced.cuh).
//
// Buffer on each rank:  row counts [source rank],  then [step % 2][block][source][chunk]
// In each step a block stages `chunks` chunks in each slot, and after the barrier copies them out.
// Bytes that several ranks want are staged only once, and those ranks pull them:
//
//   all-to-all   a rank puts each part to its reader, which has a slot for each source
//   all-gather   a rank puts its part into its own slot
//   broadcast    the root deals its message out to the peers' slots, and so sends it only once
//
// Two ranks share as many barriers as the longer of their two streams has steps.
#include "collectives/movement/routes.cuh"
#include "protocols/fenced.cuh"

constexpr int COUNT_PACKS = 64;

__global__ void __launch_bounds__(512, 2)
    move_staged(wb::Comm comm, wb::List<const char*> x, wb::List<char*> out,
                wb::List<long> row_bytes, wb::Constant<int> pattern, int root,
                wb::List<wb::u64> ends, int chunks, wb::Constant<bool> streamed) {
  __shared__ int steps_with[64];
  const unsigned size = comm.size(), rank = comm.rank();
  const bool pulled = pattern == ALL_GATHER || pattern == BROADCAST;
  const unsigned shares = pattern == BROADCAST ? max(size - 1, 1u) : 1;  // of a stream, in a step
  const Routes routes{pattern, root, int(rank), ends};
  const Tensors tensors{x, out, row_bytes};
  const auto buffer = comm.buffer<Pack>();
  const auto counts = buffer.as<long>();
  const auto slot = [&](unsigned step, unsigned source, unsigned chunk) {
    const unsigned block = step % 2 * gridDim.x + blockIdx.x;
    return buffer + (COUNT_PACKS +
                     ((pulled ? block : block * size + source) * chunks + chunk) * CHUNK_PACKS);
  };
  // `holder` has that chunk of the stream in its slot.
  const auto find = [&](Rows rows, int step, unsigned holder, unsigned chunk) {
    const unsigned share = pattern == BROADCAST ? (holder + size - root - 1) % size : 0;
    const long turn = (long(step) * gridDim.x + blockIdx.x) * shares + share;
    return tensors.find(rows, turn * chunks + chunk, CHUNK_BYTES);
  };
  // Calls move(peer, chunk) for `count` ranks. Ranks do not all start with the same one.
  const auto for_chunks = [&](unsigned first, unsigned count, auto move) {
    for (unsigned item = warp_index(); item < count * chunks; item += warp_count())
      move((first + item / chunks) % size, item % chunks);
  };

  // Uneven splits are not in the call's signature, so block 0 tells each peer what to expect.
  const bool compares = pattern == UNEVEN && blockIdx.x == 0;
  for (int peer = threadIdx.x; peer < size; peer += blockDim.x) {
    const long longer = max(tensors.units(routes.to(peer), CHUNK_BYTES),
                            tensors.units(routes.from(peer), CHUNK_BYTES));
    const long turns = wb::ceil_div<long>(longer, shares * chunks) - blockIdx.x;
    steps_with[peer] = max(int(wb::ceil_div<long>(max(turns, 0l), gridDim.x)), int(compares));
    if (compares) comm.store(peer, counts + rank, routes.to(peer).count);
  }
  __syncthreads();  // steps_with is whole before any thread reads it
  int steps = 0;
  for (int peer = 0; peer < size; ++peer) steps = max(steps, steps_with[peer]);

  for (int step = 0; step < steps; ++step) {
    wb::phase("put");
    const unsigned holders = !pulled ? size : pattern == ALL_GATHER || rank == root ? shares : 0;
    for_chunks(rank + (pattern != ALL_GATHER), holders, [&](unsigned holder, unsigned index) {
      const auto sent = find(routes.to(holder), step, holder, index);
      if (sent.bytes <= 0) return;
      const char* from = x[sent.tensor] + sent.offset;
      char* own = out[sent.tensor] + find(routes.from(rank), step, holder, index).offset;
      Chunk chunk(sent.bytes, streamed);
      chunk.load(from);
      if (holder != rank || pulled) chunk.put(comm, holder, slot(step, rank, index));
      if (holder == rank && own != from) chunk.store(own);
    });

    wb::phase("barrier");
    // The puts have landed, and the other slots have been read.
    comm.barrier(step, [&](int peer) WB_LAMBDA { return step < steps_with[peer]; });
    for (int peer = threadIdx.x; compares && step == 0 && peer < size; peer += blockDim.x)
      if (comm.load(counts + peer) != routes.from(peer).count) comm.disagree_with(peer);

    wb::phase("get");
    const unsigned sources = pattern != BROADCAST ? size - 1 : rank != root ? size : 0;
    for_chunks(rank + 1, sources, [&](unsigned peer, unsigned index) {
      const auto received =
          find(routes.from(pattern == BROADCAST ? root : peer), step, peer, index);
      if (received.bytes <= 0 || (pattern == BROADCAST && peer == root)) return;
      Chunk chunk(received.bytes, streamed);
      chunk.get(comm, pulled ? peer : rank, slot(step, peer, index));
      chunk.store(out[received.tensor] + received.offset);
    });
  }
}
