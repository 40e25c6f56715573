// One-shot all-reduce: each rank sends its whole input to every peer and adds up what it is sent.
//
// Buffer on each rank:  [run of 32 packs][source rank][pack]
// The data is its own flag, and its reader empties the place again. That place is next written two
// calls later, by a peer that has had our greeting for the call in between.
#include "collectives/tiles.cuh"

__global__ void __launch_bounds__(512, 1)
    all_reduce_oneshot(wb::Launch launch, const T* x, const T* residual, const W* weight, T* out,
                       T* residual_out, int elements, int hidden, float eps, float weight_bias,
                       int walk, bool aligned, bool fused, bool multicast) {
  const Message message{elements, hidden, walk, aligned};
  Epilogue epilogue{message, residual, weight, out, residual_out, eps, weight_bias, fused};

  launch.wait_for_predecessor();  // earlier launches are done with the tensors and the epoch
  launch.release_successor();
  wb::phase("send");
  Packs current = message.load(x, message.tile(0)), next = message.load(x, message.tile(1));
  wb::Comm comm = launch.enter();
  const auto buffer = comm.buffer<Pack>();
  const int kept = multicast ? -1 : comm.rank();
  const auto slots = [&](unsigned index) {
    return buffer + (index / 32 * comm.size() * 32 + index % 32);
  };

  const auto send = [&](const Tile& tile, const Packs& packs) {
#pragma unroll
    for (int k = 0; k < PACKS; ++k)
      if (tile.count[k] > 0)
        spread(comm, multicast, slots(tile.index[k]) + comm.rank() * 32, packs.at[k]);
  };

  // Sends run one tile ahead of sums, and loads two, so that a poll seldom has to be repeated.
  send(message.tile(0), current);
  comm.greet();
  for (int step = 0; message.has(step); ++step) {
    const Tile tile = message.tile(step);
    send(message.tile(step + 1), next);
    const Packs later = message.load(x, message.tile(step + 2));
    const auto operands = epilogue.load(tile);

    wb::phase("receive");
#pragma unroll
    for (int k = 0; k < PACKS; ++k)
      if (tile.count[k] > 0)
        current.at[k] = sum_over_ranks(comm, slots(tile.index[k]), kept, current.at[k]);

    wb::phase("finish");
    epilogue.finish(step, current, operands);
    current = next;
    next = later;
  }
  wb::phase("leave");
  comm.leave();  // no peer gets two calls ahead
}
