// One-shot all-reduce: each rank sends its whole input to every peer and adds up what it is sent.
//
// Buffer on each rank:  [chunk of 32 packs][source rank][pack]
// protocols/lamport.cuh says why it can be used again.
#include "collectives/all_reduce/tiles.cuh"
#include "collectives/epilogue.cuh"

__global__ void __launch_bounds__(512, 1)
    all_reduce_oneshot(wb::Launch launch, const T* x, const T* residual, const W* weight, O* out,
                       T* residual_out, float* scales, int elements, int hidden, float eps,
                       float weight_bias, wb::Constant<int> tiling, wb::Constant<bool> aligned,
                       wb::Constant<bool> streamed, wb::Constant<int> epilogue_kind,
                       wb::Constant<int> warps, wb::Constant<bool> multicast) {
  const Message message{elements, hidden, tiling, aligned, streamed};
  Epilogue epilogue(message, epilogue_kind, residual, weight, out, residual_out, scales, eps,
                    weight_bias, warps);
  launch.pdl_wait();  // earlier launches are done with the tensors and the epoch
  wb::phase("send");
  // These loads come first, so that the rest is prepared while they are in flight.
  wb::Comm comm = launch.enter();
  Packs current = message.load(x, message.tile(0)), next = message.load(x, message.tile(1));
  auto operands = epilogue.load(message.tile(0));
  launch.release_successor();  // pdl_trigger(), by the name that users' edits look for
  epilogue.open();
  if (multicast) comm.begin_multicast();
  const auto buffer = comm.buffer<Pack>();
  const int kept = multicast ? -1 : comm.rank();
  const auto slots = [&](const Tile& tile, int k) {
    const unsigned index = tile.index[k];
    return buffer + (index / 32 * comm.size() * 32 + index % 32);
  };

  const auto send = [&](const Tile& tile, const Packs& packs) {
#pragma unroll
    for (int k = 0; k < PACKS; ++k)
      if (tile.count[k] > 0)
        spread(comm, multicast, slots(tile, k) + unsigned(comm.rank() * 32), packs.at[k]);
  };

  // Sends go one tile ahead of sums, and loads two, so that a poll seldom has to be repeated.
  send(message.tile(0), current);
  comm.handshake();
  for (int step = 0; message.has(step); ++step) {
    const Tile tile = message.tile(step);
    send(message.tile(step + 1), next);
    const Packs later = message.load(x, message.tile(step + 2));
    if (step > 0) operands = epilogue.load(tile);

    wb::phase("receive");
    const auto terms = [&](int k) { return Terms{comm, slots(tile, k), kept, multicast}; };
#pragma unroll
    for (int k = 0; k < PACKS; ++k)
      if (tile.count[k] > 0) current.at[k] = terms(k).sum(current.at[k]);

    wb::phase("finish");
    epilogue.finish(step, current, operands, [&] {
#pragma unroll
      for (int k = 0; k < PACKS; ++k)
        if (tile.count[k] > 0) terms(k).clear();
    });
    current = next;
    next = later;
  }
  wb::phase("leave");
  comm.leave();  // no peer gets two calls ahead
}
