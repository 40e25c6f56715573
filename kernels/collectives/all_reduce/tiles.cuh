// How an all-reduce tiles its rows, and adds them up.
//
// A cluster takes every cluster_count()-th row, one tile at a time, and a thread holds PACKS packs
// of the tile. Most rows are one tile. The same thread has the same packs on every rank.
//
// Compiled with T (the element) and PACKS.
#pragma once

using wb::Floats;
using wb::Pack;
constexpr int PER_PACK = wb::PER_PACK<T>;

// How many sources a thread polls at once.
constexpr int BATCH = WB_RANKS < 8 ? WB_RANKS : 8;

// FULL is ONE_TILE where every thread has all its packs, and so nothing to test.
enum Tiling { FULL, ONE_TILE, ONE_TILE_A_ROW, WIDE_ROWS };

class Message {
 public:
  struct Packs {
    Pack at[PACKS];
  };

  // One thread's share of one tile.
  struct Tile {
    int element[PACKS];  // each pack's first element, in the whole message
    int column[PACKS];   // and within the row
    int count[PACKS];    // how many elements are left from there; <= 0 if there is no such pack
    int index[PACKS];    // each pack's number in the whole message
    int part;            // the tile's number in the row
  };

  const int elements;  // the last row may be short
  const int hidden;
  const int tiling;
  const bool aligned;
  const bool streamed;  // the tensors are too large for L2, which is better spent on the buffer

  __device__ __forceinline__ int parts() const {
    return tiling == WIDE_ROWS ? wb::ceil_div(row_packs(), wb::cluster_threads() * PACKS) : 1;
  }
  __device__ __forceinline__ int row(int step) const {
    return wb::cluster_index() + step / parts() * wb::cluster_count();
  }
  // With one tile, every cluster has a step, which only in an empty call has no packs.
  __device__ __forceinline__ bool has(int step) const {
    return tiling <= ONE_TILE ? step == 0 : step >= 0 && row(step) * hidden < elements;
  }

  // A step that the cluster does not have gives a tile without packs.
  __device__ __forceinline__ Tile tile(int step) const {
    Tile tile;
    tile.part = step % parts();
    const int start = row(step) * hidden, length = has(step) ? min(hidden, elements - start) : 0;
#pragma unroll
    for (int k = 0; k < PACKS; ++k) {
      const int pack = (tile.part * PACKS + k) * wb::cluster_threads() + wb::thread_in_cluster();
      tile.column[k] = pack * PER_PACK;
      if (tiling == FULL) {
        const int earlier = (row(step) * (PACKS - 1) + k) * wb::cluster_threads();
        tile.index[k] = earlier + blockIdx.x * blockDim.x + threadIdx.x;
        tile.element[k] = tile.index[k] * PER_PACK;
        tile.count[k] = has(step) ? PER_PACK : 0;
      } else {
        tile.index[k] = row(step) * row_packs() + pack;
        tile.element[k] = start + tile.column[k];
        tile.count[k] = has(step) ? length - tile.column[k] : 0;
      }
    }
    return tile;
  }

  __device__ __forceinline__ Packs load(const T* from, const Tile& tile) const {
    Packs packs;
#pragma unroll
    for (int k = 0; k < PACKS; ++k)
      packs.at[k] = wb::load_pack(from + tile.element[k], tile.count[k], aligned, streamed);
    return packs;
  }

  __device__ __forceinline__ void store(T* to, const Tile& tile, const Packs& packs) const {
#pragma unroll
    for (int k = 0; k < PACKS; ++k)
      wb::store_pack(to + tile.element[k], packs.at[k], tile.count[k], aligned, streamed);
  }

  __device__ __forceinline__ int row_packs() const { return wb::ceil_div(hidden, PER_PACK); }
};

using Packs = Message::Packs;
using Tile = Message::Tile;

// A multicast also lands on this rank, which then has to receive it like any other.
__device__ __forceinline__ void spread(const wb::Comm& comm, bool multicast, wb::Symmetric<Pack> to,
                                       const Pack& pack) {
  if (multicast) comm.send_to_all(to, pack);
  else comm.send_to_peers(to, pack);
}

// Adds up one pack from each rank, in rank order. fetch(first, packs) replaces those of the next
// BATCH ranks that are not `own`.
template <class Fetch>
__device__ __forceinline__ Pack add_in_order(int ranks, const Pack& own, Fetch fetch) {
  Floats<T> sum = {};  // from +0, so that the signs of zeros on the wire make no difference
#pragma unroll 1
  for (int first = 0; first < ranks; first += BATCH) {
    Pack packs[BATCH];
#pragma unroll
    for (Pack& pack : packs) pack = own;
    fetch(first, packs);
    // One addition rounds to the same bits without float32, in far fewer instructions.
    if (ranks == 2) return wb::add_packs<T>(wb::add_packs<T>(packs[0], packs[1 % BATCH]), Pack{});
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (first + i >= ranks) break;
      const Floats<T> term = wb::to_floats<T>(packs[i]);
#pragma unroll
      for (int e = 0; e < PER_PACK; ++e) sum.at[e] += term.at[e];
    }
  }
  return wb::to_pack(sum);
}

// A Lamport pack from each rank but `kept`. They lie a chunk of 32 apart.
struct Terms {
  const wb::Comm& comm;
  wb::Symmetric<Pack> from;
  int kept;
  bool multicast = false;

  __device__ __forceinline__ auto batch(int first) const {
    return [=](int i) WB_LAMBDA {
      const int peer = first + i;
      const bool arrives = peer < comm.size() && peer != kept;
      return wb::Expected{arrives ? peer : -1, from + peer * 32, multicast};
    };
  }

  // Waits for them. `own` stands for the rank `kept`, and clear() has to follow.
  __device__ __forceinline__ Pack sum(const Pack& own, wb::Site site = {}) const {
    return add_in_order(comm.size(), own, [&](int first, auto& packs) WB_LAMBDA {
      comm.await(packs, batch(first), site);
    });
  }

  __device__ __forceinline__ void clear() const {
#pragma unroll 1
    for (int first = 0; first < comm.size(); first += BATCH) comm.clear<BATCH>(batch(first));
  }
};
