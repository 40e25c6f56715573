// Fused all-reduce of a large message: two-shot, in fenced steps (protocols/fenced.cuh). The ranks
// take turns to own the chunks of 512 bytes in a block's tile.
//
// Buffer on each rank:  [block][step % 2][terms, sums][chunk][pack]
// Between two barriers a block puts tile s to its owners, adds up its own chunks of tile s - 1 and
// puts the sums, and finishes tile s - 2.
#include "collectives/all_reduce/tiles.cuh"
#include "collectives/epilogue.cuh"

__global__ void __launch_bounds__(512, 2)
    all_reduce_norm_staged(wb::Launch launch, const T* x, const T* residual, const W* weight,
                           O* out, T* residual_out, float* scales, int elements, int hidden,
                           float eps, float weight_bias, wb::Constant<int> tiling,
                           wb::Constant<bool> aligned, wb::Constant<bool> streamed,
                           wb::Constant<int> epilogue_kind) {
  const Message message{elements, hidden, tiling, aligned, streamed};
  Epilogue epilogue(message, epilogue_kind, residual, weight, out, residual_out, scales, eps,
                    weight_bias);
  launch.pdl_wait();  // earlier launches are done with the tensors and the epoch
  launch.pdl_trigger();
  wb::Comm comm = launch.enter();
  epilogue.open();
  comm.handshake();

  const unsigned size = comm.size(), rank = comm.rank();
  const unsigned chunks = wb::ceil_div(blockDim.x / 32 * PACKS, size) * size;
  const auto own = comm.buffer<Pack>() + (blockIdx.x * 4 * chunks * 32 + threadIdx.x % 32);
  const auto chunk = [&](int k) WB_LAMBDA { return threadIdx.x / 32 * PACKS + k; };
  const auto owner = [&](int k) WB_LAMBDA { return (chunk(k) + blockIdx.x) % size; };
  const auto terms = [&](int step, int k) WB_LAMBDA {
    return own + (unsigned(step) % 2 * 2 * chunks + chunk(k) / size * size) * 32;
  };
  const auto sums = [&](int step, int k) WB_LAMBDA {
    return own + ((unsigned(step) % 2 * 2 + 1) * chunks + chunk(k)) * 32;
  };

  const auto load_for_others = [&](int step) WB_LAMBDA {
    const Tile tile = message.tile(step);
    Packs packs;
#pragma unroll
    for (int k = 0; k < PACKS; ++k)
      packs.at[k] = wb::load_pack(x + tile.element[k], owner(k) == rank ? 0 : tile.count[k],
                                  aligned, streamed);
    return packs;
  };

  const auto put = [&](int step, const Packs& packs) WB_LAMBDA {
    const Tile tile = message.tile(step);
#pragma unroll
    for (int k = 0; k < PACKS; ++k)
      if (tile.count[k] > 0 && owner(k) != rank)
        comm.store(owner(k), terms(step, k) + rank * 32, packs.at[k]);
  };

  const auto reduce = [&](int step) WB_LAMBDA {
    const Tile tile = message.tile(step);
#pragma unroll
    for (int k = 0; k < PACKS; ++k) {
      if (tile.count[k] <= 0 || owner(k) != rank) continue;
      const Pack ours = wb::load_pack(x + tile.element[k], tile.count[k], aligned, streamed);
      const Pack sum = add_in_order(size, ours, [&](int first, auto& packs) WB_LAMBDA {
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
          if (first + i < size && first + i != rank)
            packs[i] = comm.load(terms(step, k) + (first + i) * 32);
      });
#pragma unroll(BATCH)
      for (unsigned i = 1; i <= size; ++i) comm.store((rank + i) % size, sums(step, k), sum);
    }
  };

  const auto gather = [&](int step) WB_LAMBDA {
    const Tile tile = message.tile(step);
    Packs packs = {};
#pragma unroll
    for (int k = 0; k < PACKS; ++k)
      if (tile.count[k] > 0) packs.at[k] = comm.load(sums(step, k));
    return packs;
  };

  Packs next = load_for_others(0);
  for (int step = 0; message.has(max(step - 2, 0)); ++step) {
    wb::phase("put");
    put(step, next);
    wb::phase("reduce");
    reduce(step - 1);

    wb::phase("finish");
    // These loads are in flight during the fence, and the epilogue's stores come after it.
    Packs packs = gather(step - 2);
    const auto operands = epilogue.load(message.tile(step - 2));
    next = load_for_others(step + 1);
    const bool has_put = message.has(max(step - 1, 0));
    if (has_put) comm.signal_peers(step);  // this turn's puts are out, and its slots are read
    if (step >= 2) epilogue.finish(step - 2, packs, operands);
    wb::phase("barrier");
    if (has_put) comm.wait_for_peers(step);  // and so are the peers'
  }
  wb::phase("leave");
  comm.leave();  // no peer gets two calls ahead
}
