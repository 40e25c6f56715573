// Two-shot all-reduce: each chunk of 32 packs has an owner, which adds it up and sends the sum to
// all. Chunks go to the ranks in turn, so all have work even when there is one token.
//
// Buffer on each rank:  terms [owned chunk][source rank][pack],  then sums [pack]
// protocols/lamport.cuh says why it can be used again.
#include "collectives/all_reduce/tiles.cuh"
#include "collectives/epilogue.cuh"

__global__ void __launch_bounds__(512, 1)
    all_reduce_twoshot(wb::Launch launch, const T* x, const T* residual, const W* weight, O* out,
                       T* residual_out, float* scales, int elements, int hidden, float eps,
                       float weight_bias, wb::Constant<int> tiling, wb::Constant<bool> aligned,
                       wb::Constant<bool> streamed, wb::Constant<int> epilogue_kind,
                       wb::Constant<int> warps, wb::Constant<bool> multicast, int term_packs) {
  const Message message{elements, hidden, tiling, aligned, streamed};
  Epilogue epilogue(message, epilogue_kind, residual, weight, out, residual_out, scales, eps,
                    weight_bias, warps);
  launch.pdl_wait();  // earlier launches are done with the tensors and the epoch
  // These loads come first, so that the rest is prepared while they are in flight.
  wb::Comm comm = launch.enter();
  Packs next = message.load(x, message.tile(0)), scattered = {}, reduced = {};
  launch.pdl_trigger();
  epilogue.open();
  if (multicast) comm.begin_multicast();
  const auto terms = comm.buffer<Pack>(), sums = terms + term_packs;
  const auto owner = [&](unsigned index) { return int(index / 32 % unsigned(comm.size())); };
  const auto slots = [&](unsigned index) {
    return terms + (index / 32 / comm.size() * comm.size() * 32 + index % 32);
  };

  const auto scatter = [&](const Tile& tile, const Packs& packs) {
    wb::phase("scatter");
#pragma unroll
    for (int k = 0; k < PACKS; ++k) {
      const int to = owner(tile.index[k]);
      if (tile.count[k] > 0 && to != comm.rank())
        comm.send(to, slots(tile.index[k]) + comm.rank() * 32, packs.at[k]);
    }
  };

  // Replaces the packs that this rank owns by their sums.
  const auto reduce = [&](const Tile& tile, Packs& packs) {
    wb::phase("reduce");
#pragma unroll
    for (int k = 0; k < PACKS; ++k) {
      if (tile.count[k] <= 0 || owner(tile.index[k]) != comm.rank()) continue;
      const Terms theirs{comm, slots(tile.index[k]), comm.rank()};
      packs.at[k] = theirs.sum(packs.at[k]);
      spread(comm, multicast, sums + tile.index[k], packs.at[k]);
      theirs.clear();
    }
  };

  // Replaces all the others.
  const auto gather = [&](const Tile& tile, Packs& packs) {
    wb::phase("gather");
    comm.receive(packs.at, [&](int k) WB_LAMBDA {
      const int from = owner(tile.index[k]);
      const bool arrives = tile.count[k] > 0 && (multicast || from != comm.rank());
      return wb::Expected{arrives ? from : -1, sums + tile.index[k], multicast};
    });
    // No sum is -0, so this undoes just what sending did, and all ranks have the owner's bits.
#pragma unroll
    for (int i = 0; i < 4 * PACKS; ++i)
      if (packs.at[i / 4].word[i % 4] == wb::SIGN_BIT) packs.at[i / 4].word[i % 4] = 0;
    wb::phase("finish");
  };

  if (tiling <= ONE_TILE) {
    const Tile tile = message.tile(0);
    scatter(tile, next);
    comm.handshake();
    const auto operands = epilogue.load(tile);
    reduce(tile, next);
    gather(tile, next);
    epilogue.finish(0, next, operands);
  } else {
    comm.handshake();
    // Each hop goes one tile ahead of the next, so that a poll seldom has to be repeated.
    for (int step = -2; message.has(max(step, 0)); ++step) {
      const Packs current = next;
      scatter(message.tile(step + 2), current);
      next = message.load(x, message.tile(step + 3));
      const auto operands = epilogue.load(message.tile(step));
      reduce(message.tile(step + 1), scattered);
      if (step >= 0) {
        gather(message.tile(step), reduced);
        epilogue.finish(step, reduced, operands);
      }
      reduced = scattered;
      scattered = current;
    }
  }
  wb::phase("leave");
  comm.leave();  // no peer gets two calls ahead
}
