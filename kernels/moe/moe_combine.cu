// MoE combine: every rank sends its part of a token home, where the parts are added in rank order.
//
// A unit is 32 packs of a token, and a warp adds up one in each step. A small exchange's parts are
// their own flag, and their reader empties the places again; (unit, home) pairs are dealt out to
// all warps to send. A large one is `fenced`, which saves those writes: a warp sends the unit that
// it will add, and blocks meet in between. Places are next written after a dispatch that has met
// us.
#include "moe/combine_norm.cuh"
#include "moe/slot.cuh"

constexpr int BATCH = 8;

// Adds the weighted outputs of a row's experts on this rank. Lane k has the place of its k-th
// expert or -1, and `first` is the output at the first place.
__device__ __forceinline__ Pack weighted_sum(const Pack* y, long packs, const float* weights,
                                             int place, const Pack& first, bool in_row) {
  wb::Floats<T> sum = {};
  const wb::u32 all = __ballot_sync(~0u, place >= 0);
  for (wb::u32 left = all; left; left &= left - 1) {
    const int at = __shfl_sync(~0u, place, __ffs(left) - 1);
    const float weight = weights ? weights[at] : 1.f;
    Pack output = first;
    if (left != all && in_row) output = y[at * packs];
    const wb::Floats<T> term = wb::to_floats<T>(output);
#pragma unroll
    for (int e = 0; e < wb::PER_PACK<T>; ++e) sum.at[e] = fmaf(weight, term.at[e], sum.at[e]);
  }
  return wb::to_pack(sum);
}

// `targets`, `counts` and `chunks` are as the dispatch left them. `in_slot` says that `y` is the
// slot's values. With a `norm_depth` the sums go through the norm, and a token's units are padded
// to that many for each warp of a cluster. WB_RESIDENT blocks must fit on a multiprocessor.
__global__ void __launch_bounds__(256, WB_RESIDENT)
    moe_combine(wb::Launch launch, const Pack* y, Pack* out, const wb::u32* targets,
                const wb::u64* chunks, const int* counts, const int* places, const float* weights,
                const Pack* shared, const Pack* residual, const Pack* weight, Pack* residual_out,
                float eps, float weight_bias, long returns, int tokens, bool in_slot,
                int max_tokens, int packs, unsigned token_units, int top_k, bool by_expert,
                int pairs, bool fenced, bool single, int halves, int norm_depth, bool wide_weight) {
  const int size = launch.size(), rank = launch.rank(), lane = threadIdx.x % 32;
  const int warps = gridDim.x * blockDim.x / 32,
            warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  const bool keeps_own = !by_expert && halves == (SEND | RECEIVE);
  CombineNorm norm{shared,    residual,    weight,      out,   residual_out,
                   eps,       weight_bias, wide_weight, packs, int(token_units),
                   norm_depth};

  launch.wait_for_predecessor();  // earlier launches are done with the tensors and the epoch
  launch.release_successor();
  wb::phase("send");
  wb::Comm comm = launch.enter();
  const auto place_of = [&](int source, int token, int pack) WB_LAMBDA {
    return (comm.registered<char>() + returns).as<Pack>() +
           ((long(source) * max_tokens + token) * packs + pack);
  };
  // The row here that holds a token of `home`, or -1.
  const auto row_of = [&](int home, int token) WB_LAMBDA {
    // No branch, so that a batch's loads are in flight together.
    const wb::u64 chunk = chunks[min(token, max_tokens - 1) / 32 * size + home];
    const int row = Chunk{wb::u32(chunk), int(chunk >> 32)}.row_of(token);
    return (row >= 0) & (token < counts[size + home]) ? home * max_tokens + row : -1;
  };

  const auto send = [&](int step) WB_LAMBDA {
    for (int base = 0; base < pairs; base += BATCH) {
      int home[BATCH], token[BATCH], pack[BATCH], row[BATCH], place[BATCH];
      Pack held[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const unsigned pair = (step * size + base + i) * warps + warp;
        const unsigned unit = fenced ? norm.unit_of(step, warp, warps) : pair / size;
        home[i] = fenced ? unsigned(rank + 1 + base + i) % size : pair % size;
        token[i] = unit / token_units;
        pack[i] = unit % token_units * 32 + lane;
        row[i] = base + i < pairs ? row_of(home[i], token[i]) : -1;
        if (keeps_own && home[i] == rank) row[i] = -1;
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        place[i] = by_expert && row[i] >= 0 && lane < top_k ? places[row[i] * top_k + lane] : -1;
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (row[i] < 0) continue;
        const long at =
            by_expert ? __shfl_sync(~0u, place[i], __ffs(__ballot_sync(~0u, place[i] >= 0)) - 1)
                      : row[i];
        if (pack[i] < packs && at >= 0) held[i] = y[at * packs + pack[i]];
      }
      // A home that has these rows back may overwrite them with its next dispatch.
      if (in_slot) wb::stores_depend_on_loads();
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (row[i] < 0) continue;
        if (by_expert)
          held[i] = weighted_sum(y + pack[i], packs, weights, place[i], held[i], pack[i] < packs);
        if (pack[i] >= packs) continue;
        if (fenced) comm.store(home[i], place_of(rank, token[i], pack[i]), held[i]);
        else comm.send(home[i], place_of(rank, token[i], pack[i]), held[i]);
      }
    }
  };

  const auto add_up = [&](int token, int pack) WB_LAMBDA {
    const long own_row = keeps_own ? row_of(rank, token) : -1;
    Pack own = {};
    if (own_row >= 0) own = y[own_row * packs + pack];
    wb::Floats<T> sum = {};
    for (int base = 0; base < size; base += BATCH) {
      wb::u32 going[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        going[i] = base + i < size ? targets[token / 32 * size + base + i] : 0;
      const auto has_part = [&](int i) WB_LAMBDA { return bool(going[i] >> token % 32 & 1); };
      const auto is_kept = [&](int i) WB_LAMBDA { return keeps_own && base + i == rank; };
      Pack parts[BATCH];
      const auto expected = [&](int i) WB_LAMBDA {
        return wb::Expected{has_part(i) && !is_kept(i) ? base + i : -1,
                            place_of(base + i, token, pack)};
      };
      if (!fenced) comm.receive(parts, expected);
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (fenced && expected(i).peer >= 0) parts[i] = comm.load(expected(i).at);
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (!has_part(i)) continue;
        if (is_kept(i)) parts[i] = own;
        const wb::Floats<T> part = wb::to_floats<T>(parts[i]);
#pragma unroll
        for (int e = 0; e < wb::PER_PACK<T>; ++e) sum.at[e] += part.at[e];
      }
    }
    return wb::to_pack(sum);
  };

  const auto finish = [&](int step) WB_LAMBDA {
    const unsigned unit = norm.unit_of(step, warp, warps);
    const int token = unit / token_units, pack = unit % token_units * 32 + lane;
    if (token >= tokens) return;
    if (norm_depth) norm.finish(step, token, pack, [&]() WB_LAMBDA { return add_up(token, pack); });
    else if (pack < packs) out[long(token) * packs + pack] = add_up(token, pack);
  };

  // With `single` there is one step, in which a warp may have fewer `pairs` than there are ranks.
  int most_tokens = 0;
  for (int peer = 0; !single && peer < size; ++peer)
    most_tokens = max(most_tokens, counts[size + peer]);
  const int depth = max(norm_depth, 1);
  const int steps =
      single ? 1 : wb::ceil_div<int>(most_tokens * token_units, warps * depth) * depth;
  for (int step = 0; halves & SEND && step < steps; ++step) send(step);
  comm.greet();
  if (halves & RECEIVE) {
    if (fenced)
      comm.meet();  // what the peers' blocks of this index sent, now or before, has landed
    wb::phase("add");
    for (int step = 0; step < steps; ++step) finish(step);
  }
  wb::phase("leave");
  comm.leave();  // no peer gets two calls ahead
}
