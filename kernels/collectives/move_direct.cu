// All-gather, broadcast and all-to-all straight into the peers' registered outputs. Parts are whole
// packs. There is no buffer: a peer's greeting says that its output is free to be written.
//
// A broadcast to several peers goes in two hops, so that the root sends its message only once: each
// peer gets a share of every step from the root, and passes it on to the others.
#include "collectives/routes.cuh"
#include "collectives/runs.cuh"

constexpr int STEP_RUNS = 16;  // of a broadcast, for a block and a peer

__global__ void __launch_bounds__(512, 2)
    move_direct(wb::Comm comm, const char* x, char* out, long offset, long part_bytes, int pattern,
                int root) {
  const int size = comm.size(), rank = comm.rank();
  const auto there = (comm.registered<char>() + offset).as<Pack>();
  const long part_runs = wb::ceil_div(part_bytes, RUN_BYTES);
  const auto load = [&](const char* part, long index) {
    Run run(part_bytes - index * RUN_BYTES);
    run.load(part + index * RUN_BYTES);
    return run;
  };

  comm.wait_for_entries();  // the peers' earlier launches come before our writes

  wb::phase("put");
  int step = 0;
  if (pattern == BROADCAST) {
    const int peers = size - 1, position = (rank - root - 1 + size) % size;
    const auto peer_at = [&](int place) { return (root + 1 + place) % size; };
    // Run i belongs to the peer at place i % peers; a round is one run for each.
    const long rounds = peers ? wb::ceil_div<long>(part_runs, peers) : 0;
    const long share = wb::ceil_div<long>(rounds, gridDim.x),
               last = min(rounds, (blockIdx.x + 1) * share);
    for (long first = blockIdx.x * share; first < last; first += STEP_RUNS, ++step) {
      const long end = min(first + STEP_RUNS, last);
      if (rank == root) {
        for (long index = first * peers + warp_index(); index < end * peers; index += warp_count())
          load(x, index).put(comm, peer_at(index % peers), there + index * RUN_PACKS);
      }
      if (peers == 1) continue;
      // The shares have landed. The last meeting would say so too, but this lets the hops overlap.
      if (rank == root) comm.signal_peers(step);
      else comm.wait(root, step);
      for (long round = first + warp_index(); rank != root && round < end; round += warp_count()) {
        const long index = round * peers + position;
        const Run run = load(out, index);
        for (int i = 1; i < peers; ++i)
          run.put(comm, peer_at((position + i) % peers), there + index * RUN_PACKS);
      }
    }
  } else {
    const long own = rank * part_bytes;
    const auto target = there + own / long(sizeof(Pack));
    for (long index = blockIdx.x * warp_count() + warp_index(); index < part_runs;
         index += gridDim.x * warp_count()) {
      Run run = load(pattern == ALL_GATHER ? x : x + own, index);
      if (x != out + own || pattern == ALL_TO_ALL) run.store(out + own + index * RUN_BYTES);
      for (int i = 1; i < size; ++i) {
        const int peer = (rank + i) % size;
        if (pattern == ALL_TO_ALL) run = load(x + peer * part_bytes, index);
        run.put(comm, peer, target + index * RUN_PACKS);
      }
    }
  }
  wb::phase("meet");
  comm.meet(step);  // all that peers write to our output has landed before this launch ends
}
