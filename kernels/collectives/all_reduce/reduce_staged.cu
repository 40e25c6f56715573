// All-reduce and reduce-scatter of any size, in fenced steps (protocols/fenced.cuh). Each rank owns
// a share of the message.
//
// Buffer on each rank:  [step % 2][block][source rank][chunk], with results in the rank's own place
// Between two barriers a block puts step s to its owners, reduces its own share of step s - 1, and
// pulls the others' results of step s - 2.
#include "collectives/all_reduce/combine.cuh"
#include "protocols/fenced.cuh"

// What becomes of the results.
enum Delivery { KEPT, STAGED, DIRECT };

__global__ void __launch_bounds__(512, 2)
    reduce_staged(wb::Comm comm, const char* x, char* out, long offset, long bytes, long share,
                  wb::Constant<int> op, wb::Constant<int> delivery, int chunks,
                  wb::Constant<bool> streamed) {
  const int size = comm.size(), rank = comm.rank();
  const auto buffer = comm.buffer<Pack>();
  const auto slot = [&](int step, int source) {
    return buffer + ((step % 2 * gridDim.x + blockIdx.x) * size + source) * chunks * CHUNK_PACKS;
  };
  // Where a step starts within a share, and how much of `owner`'s share is left from there.
  const auto start = [&](int step) {
    return (long(step) * gridDim.x + blockIdx.x) * chunks * CHUNK_BYTES;
  };
  const auto left = [&](int owner, long from) { return min(share, bytes - owner * share) - from; };
  const auto exists = [&](int step) { return step >= 0 && start(step) < share; };

  // Calls move(peer, chunk, index of the chunk, offset in the message) for each chunk of the step.
  const auto for_peers_chunks = [&](int step, auto move) {
    for (int item = warp_index(); exists(step) && item < (size - 1) * chunks;
         item += warp_count()) {
      const int peer = (rank + 1 + item / chunks) % size;
      const long from = start(step) + item % chunks * CHUNK_BYTES;
      Chunk chunk(left(peer, from), streamed);
      if (chunk.bytes > 0) move(peer, chunk, item % chunks * CHUNK_PACKS, peer * share + from);
    }
  };

  const auto reduce = [&](int step) {
    for (int pack = threadIdx.x; exists(step) && pack < chunks * CHUNK_PACKS; pack += blockDim.x) {
      const long from = start(step) + pack * long(sizeof(Pack)), count = left(rank, from),
                 at = rank * share + from;
      if (count <= 0) break;
      const Pack own = wb::load_bytes(x + at, count, streamed);
      Reduction<Pack> reduction;
      constexpr int HALF = (BATCH + 1) / 2;  // within 64 registers
#pragma unroll(WB_RANKS <= 8 ? 2 : 1)
      for (int first = 0; first < size; first += HALF) {
        Pack terms[HALF];
#pragma unroll
        for (int i = 0; i < HALF; ++i) {
          terms[i] = own;
          if (first + i < size && first + i != rank)
            terms[i] = comm.load(slot(step, first + i) + pack);
        }
#pragma unroll
        for (int i = 0; i < HALF; ++i)
          if (first + i < size) reduction.take(op, first + i == 0, terms[i]);
      }
      const Pack result = reduction.result(op, size);
      wb::store_bytes(out + (delivery == KEPT ? from : at), result, count, streamed);
      if (delivery == STAGED) comm.store(rank, slot(step, rank) + pack, result);
      // A peer that is past a barrier of this call is done with its output, and has sent these
      // bytes.
      for (int i = 1; delivery == DIRECT && i < size; ++i)
        comm.store((rank + i) % size, (comm.registered<char>() + offset + at).as<Pack>(), result);
    }
  };

  for (int step = 0; exists(0); ++step) {
    wb::phase("put");
    for_peers_chunks(step, [&](int peer, Chunk& chunk, int pack, long at) {
      chunk.load(x + at);
      chunk.put(comm, peer, slot(step, rank) + pack);
    });
    wb::phase("reduce");
    reduce(step - 1);
    wb::phase("get");
    for_peers_chunks(delivery == STAGED ? step - 2 : -1,
                     [&](int peer, Chunk& chunk, int pack, long at) {
                       chunk.get(comm, peer, slot(step - 2, peer) + pack);
                       chunk.store(out + at);
                     });
    if (!exists(step) && (delivery == KEPT || !exists(step - 1))) break;  // nothing was put
    wb::phase("barrier");
    comm.barrier(step);  // this turn's puts have landed, and its slots have been read
  }
}
