// MoE combine: every rank sends its part of a token home, where the parts are added in rank order.
//
// In each step a warp sends one unit (moe/returns.cuh) to all its homes, and later
// adds up the same unit of its own rank. A small exchange uses the Lamport protocol
// (protocols/lamport.cuh). A large one is `fenced`, which saves clearing the places: a barrier
// comes in between. Places are next written after a dispatch that has had our handshake.
#include "collectives/epilogue.cuh"
#include "moe/returns.cuh"

constexpr int BATCH = WB_RANKS < 8 ? WB_RANKS : 8, PER_LANE = (WB_RANKS + 31) / 32;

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

// What a warp must know of a token. Each lane has it for every 32nd rank.
struct Route {
  int token, pack;
  wb::u64 chunk[PER_LANE];
  int count[PER_LANE];
  wb::u32 going[PER_LANE];
};

// The kernel's arguments, and its phases.
struct Combine {
  const Pack* y;
  O* out;
  const T* shared;  // a shared expert's output, which is added before the residual
  const wb::u32* targets;
  const wb::u64* chunks;
  const int *counts, *places;
  const float* weights;
  long returns;
  int tokens, max_tokens, packs;
  unsigned token_units;
  int top_k;
  bool by_expert, fenced;
  bool keeps_own;  // this rank's own parts do not go through its slot
  int size;
  int lane = threadIdx.x % 32, warps = gridDim.x * blockDim.x / 32;
  int warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32;

  __device__ __forceinline__ Route find(const Returns& rows, int step) const {
    const unsigned unit = rows.unit_of(step, warp, warps);
    return Route{int(unit / token_units), int(unit % token_units * 32 + lane)};
  }

  __device__ __forceinline__ void settle(Route& first) {
    first.token = wb::settled(first.token), first.pack = wb::settled(first.pack);
    y = wb::settled(y), chunks = wb::settled(chunks);
    counts = wb::settled(counts), targets = wb::settled(targets);
  }

  __device__ __forceinline__ Route look_up(Route route) const {
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      const unsigned peer = min(32 * i + route.pack % 32u, size - 1u);
      const unsigned at =
          max_tokens <= 32 ? peer : min(route.token, max_tokens - 1) / 32u * size + peer;
      route.chunk[i] = chunks[at], route.count[i] = counts[size + peer];
      route.going[i] = targets[at];
    }
    return route;
  }

  // Without `fixed_steps`, the ranks' token counts say how many there are.
  __device__ __forceinline__ int count_steps(int fixed_steps, int depth) const {
    int most_tokens = 0;
    for (int peer = 0; !fixed_steps && peer < size; ++peer)
      most_tokens = max(most_tokens, counts[size + peer]);
    return fixed_steps ? fixed_steps
                       : wb::ceil_div<int>(most_tokens * token_units, warps * depth) * depth;
  }

  __device__ __forceinline__ wb::Symmetric<Pack> place_of(const wb::Comm& comm, int source,
                                                          const Route& route) const {
    return (comm.registered<char>() + returns).as<Pack>() +
           (long(route.token) * packs + route.pack) + long(source) * max_tokens * packs;
  }

  // The row here that holds the token of `home`, or -1. The whole warp asks about one home.
  __device__ __forceinline__ int row_of(int home, const Route& route) const {
    const int i = PER_LANE > 1 && home >= 32;
    const wb::u64 chunk = i ? route.chunk[PER_LANE - 1] : route.chunk[0];
    const int count = i ? route.count[PER_LANE - 1] : route.count[0];
    const int row = Chunk{wb::u32(chunk), int(chunk >> 32)}.row_of(route.token);
    const int own =
        (row >= 0) & (route.token < count) ? int(32 * i + route.pack % 32u) * max_tokens + row : -1;
    return __shfl_sync(~0u, own, home % 32u);
  }

  __device__ __forceinline__ void send(const wb::Comm& comm, const Route& route) const {
    const int rank = comm.rank(), homes = size - keeps_own;
    const bool in_row = route.pack < packs;
    for (int base = 0; base < homes; base += BATCH) {
      int row[BATCH], place[BATCH];
      Pack held[BATCH] = {};
      const auto home = [&](int i) WB_LAMBDA { return int(unsigned(rank + 1 + base + i) % size); };
#pragma unroll
      for (int i = 0; i < BATCH; ++i) row[i] = base + i < homes ? row_of(home(i), route) : -1;
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        place[i] = by_expert && row[i] >= 0 && lane < top_k ? places[row[i] * top_k + lane] : -1;
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (row[i] < 0) continue;
        const int at =
            by_expert ? __shfl_sync(~0u, place[i], __ffs(__ballot_sync(~0u, place[i] >= 0)) - 1)
                      : row[i];
        if (in_row && at >= 0) held[i] = wb::read_pack(y + route.pack + long(at) * packs);
      }
      // A home that has these rows back may overwrite them with its next dispatch. That is safe,
      // since the stores below carry the rows, and so cannot leave before they have been read.
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (base + i >= homes) continue;
        if (by_expert && row[i] >= 0)
          held[i] = weighted_sum(y + route.pack, packs, weights, place[i], held[i], in_row);
        const bool goes = in_row && row[i] >= 0;
        if (fenced) comm.store_if(goes, home(i), place_of(comm, rank, route), held[i]);
        else comm.send_if(goes, home(i), place_of(comm, rank, route), held[i]);
      }
    }
  }

  // `senders` has a bit for each rank with a part of the token.
  __device__ __forceinline__ Pack add_up(const wb::Comm& comm, const Route& route, wb::u64 senders,
                                         int own_row) const {
    const int rank = comm.rank();
    Pack own = {};
    if (own_row >= 0) own = wb::read_pack(y + route.pack + long(own_row) * packs);
    if (keeps_own) senders &= ~(1ull << rank);
    wb::Floats<T> sum = {};
    for (int base = 0; base < size; base += BATCH) {
      const auto expected = [&](int i) WB_LAMBDA {
        return wb::Expected{wb::u32(senders >> base) >> i & 1 ? base + i : -1,
                            place_of(comm, base + i, route)};
      };
      Pack parts[BATCH] = {};  // zeros change no sum that starts from +0
      if (!fenced) comm.receive(parts, expected);
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (fenced && expected(i).peer >= 0) parts[i] = comm.load(expected(i).at);
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (keeps_own && base + i == rank) parts[i] = own;
        const wb::Floats<T> part = wb::to_floats<T>(parts[i]);
#pragma unroll
        for (int e = 0; e < wb::PER_PACK<T>; ++e) sum.at[e] += part.at[e];
      }
    }
    return wb::to_pack(sum);
  }

  __device__ __forceinline__ void finish(const wb::Comm& comm, Returns& rows,
                                         Epilogue<Returns>& epilogue, int step,
                                         const Route& route) const {
    if (route.token >= tokens) return;
    wb::u64 senders = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      const bool sends =
          32 * i + route.pack % 32u < size && route.going[i] >> route.token % 32u & 1;
      senders |= wb::u64(__ballot_sync(~0u, sends)) << 32 * i;
    }
    const int own_row = keeps_own ? row_of(comm.rank(), route) : -1;
    if (!rows.depth) {  // a plain combine is short enough for a tile's arithmetic to show
      Pack* const to = reinterpret_cast<Pack*>(out) + (long(route.token) * packs + route.pack);
      if (route.pack < packs) wb::write_pack(to, add_up(comm, route, senders, own_row));
      return;
    }
    rows.step = step, rows.token = route.token, rows.pack = route.pack;
    const Returns::Tile tile = rows.tile(step);
    const auto operands = epilogue.load(tile);
    Returns::Packs sums = {};
    if (shared) sums = rows.load(shared, tile);
    if (route.pack < packs)
      sums.at[0] = wb::add_packs<T>(add_up(comm, route, senders, own_row), sums.at[0]);
    epilogue.finish(step, sums, operands);
  }
};

// `targets`, `counts` and `chunks` are as the dispatch left them. With a `norm_depth` the sums go
// through the norm, and a token's units are padded to that many for each warp of a cluster.
// WB_RESIDENT blocks of WB_THREADS must fit on a multiprocessor.
__global__ void __launch_bounds__(WB_THREADS, WB_RESIDENT)
    moe_combine(wb::Launch launch, const Pack* y, O* out, const wb::u32* targets,
                const wb::u64* chunks, const int* counts, const int* places, const float* weights,
                const T* shared, const T* residual, const W* weight, T* residual_out, float eps,
                float weight_bias, long returns, int tokens, wb::Constant<int> max_tokens,
                wb::Constant<int> packs, wb::Constant<unsigned> token_units,
                wb::Constant<int> top_k, wb::Constant<bool> by_expert,
                wb::Constant<int> fixed_steps, wb::Constant<bool> small, wb::Constant<bool> fenced,
                wb::Constant<int> halves, wb::Constant<int> norm_depth) {
  const bool keeps_own = !by_expert && halves == BOTH;
  Combine combine{y,           out,     shared,    targets, chunks,     counts,
                  places,      weights, returns,   tokens,  max_tokens, packs,
                  token_units, top_k,   by_expert, fenced,  keeps_own,  launch.size()};
  Returns rows{packs * wb::PER_PACK<T>, int(token_units), norm_depth};
  Epilogue epilogue(rows, norm_depth ? NORM : SUMS, residual, weight, out, residual_out, nullptr,
                    eps, weight_bias);
  Route first = combine.find(rows, 0);
  if (small) combine.settle(first), launch.settle();

  launch.pdl_wait();  // earlier launches are done with the tensors and the epoch
  launch.pdl_trigger();
  wb::phase("send");
  first = combine.look_up(first);
  wb::Comm comm = launch.enter();
  epilogue.open();
  const int steps = combine.count_steps(fixed_steps, max(norm_depth, 1));
  // A step's route is looked up during the step before.
  const auto each_step = [&](auto phase) WB_LAMBDA {
    Route next = first;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Route route = next;
      if (step + 1 < steps) next = combine.look_up(combine.find(rows, step + 1));
      phase(step, route);
    }
  };
  if (halves & SEND)
    each_step([&](int, const Route& route) WB_LAMBDA { combine.send(comm, route); });
  comm.handshake();
  if (halves & RECEIVE) {
    // What the peers' blocks of this index sent, now or before, has landed.
    if (fenced) comm.barrier();
    wb::phase("add");
    each_step([&](int step, const Route& route)
                  WB_LAMBDA { combine.finish(comm, rows, epilogue, step, route); });
  }
  wb::phase("leave");
  comm.leave();  // no peer gets two calls ahead
}
