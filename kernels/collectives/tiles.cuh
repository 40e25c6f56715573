// How an all-reduce walks over its rows, and what it does with each sum.
//
// A cluster takes every cluster_count()-th row, one tile at a time, and a thread holds PACKS packs
// of the tile. Most rows are one tile. The same thread has the same packs on every rank.
//
// Compiled with T (the element), W (the weight's element) and PACKS.
#pragma once

using wb::Floats;
using wb::Pack;
constexpr int PER_PACK = wb::PER_PACK<T>;

// How many sources a thread polls at once.
constexpr int BATCH = WB_RANKS < 8 ? WB_RANKS : 8;

struct Packs {
  Pack at[PACKS];
};

// One thread's share of one tile.
struct Tile {
  int start;          // the row's first element
  int column[PACKS];  // each pack's first element, within the row
  int count[PACKS];   // how many elements are left from there; <= 0 if there is no such pack
  int index[PACKS];   // each pack's number in the whole message
  int part;           // the tile's number in the row
};

enum Walk { ONE_TILE, ONE_TILE_A_ROW, WIDE_ROWS };

struct Message {
  int elements;  // the last row may be short
  int hidden;
  int walk;
  bool aligned;

  __device__ __forceinline__ int row_packs() const { return wb::ceil_div(hidden, PER_PACK); }
  __device__ __forceinline__ int parts() const {
    return walk == WIDE_ROWS ? wb::ceil_div(row_packs(), wb::cluster_threads() * PACKS) : 1;
  }
  __device__ __forceinline__ int row(int step) const {
    return wb::cluster_index() + step / parts() * wb::cluster_count();
  }
  __device__ __forceinline__ bool has(int step) const {
    return step >= 0 && (walk != ONE_TILE || step == 0) && row(step) * hidden < elements;
  }

  // A step that the cluster does not have gives a tile without packs.
  __device__ __forceinline__ Tile tile(int step) const {
    Tile tile;
    tile.start = row(step) * hidden;
    tile.part = step % parts();
    const int length = has(step) ? min(hidden, elements - tile.start) : 0;
#pragma unroll
    for (int k = 0; k < PACKS; ++k) {
      const int pack = (tile.part * PACKS + k) * wb::cluster_threads() + wb::thread_in_cluster();
      tile.column[k] = pack * PER_PACK;
      tile.count[k] = has(step) ? length - tile.column[k] : 0;
      tile.index[k] = row(step) * row_packs() + pack;
    }
    return tile;
  }

  __device__ __forceinline__ Packs load(const T* from, const Tile& tile) const {
    Packs packs;
#pragma unroll
    for (int k = 0; k < PACKS; ++k)
      packs.at[k] = wb::load_pack(from + tile.start + tile.column[k], tile.count[k], aligned);
    return packs;
  }

  __device__ __forceinline__ void store(T* to, const Tile& tile, const Packs& packs) const {
#pragma unroll
    for (int k = 0; k < PACKS; ++k)
      wb::store_pack(to + tile.start + tile.column[k], packs.at[k], tile.count[k], aligned);
  }
};

// A multicast also lands on this rank, which then has to receive it like any other.
__device__ __forceinline__ void spread(const wb::Comm& comm, bool multicast, wb::Symmetric<Pack> to,
                                       const Pack& pack) {
  if (multicast) comm.send_to_all(to, pack);
  else comm.send_to_peers(to, pack);
}

// Adds up one pack from each rank, in rank order. They arrive a run of 32 apart, but for the term
// of the rank `kept`, which is `own`.
__device__ __forceinline__ Pack sum_over_ranks(const wb::Comm& comm, wb::Symmetric<Pack> from,
                                               int kept, const Pack& own, wb::Site site = {}) {
  Floats<T> sum = {};  // from +0, so that the signs of zeros on the wire make no difference
#pragma unroll 1
  for (int first = 0; first < comm.size(); first += BATCH) {
    Pack packs[BATCH];
#pragma unroll
    for (Pack& pack : packs) pack = own;
    comm.receive(
        packs,
        [&](int i) WB_LAMBDA {
          const int peer = first + i;
          return wb::Expected{peer < comm.size() && peer != kept ? peer : -1, from + peer * 32};
        },
        site);
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (first + i >= comm.size()) break;
      const Floats<T> term = wb::to_floats<T>(packs[i]);
#pragma unroll
      for (int e = 0; e < PER_PACK; ++e) sum.at[e] += term.at[e];
    }
  }
  return wb::to_pack(sum);
}

// Stores the sums; or, if `fused`, adds the residual and applies the RMS norm.
struct Epilogue {
  Message message;
  const T* residual;
  const W* weight;
  T *out, *residual_out;
  float eps, weight_bias;
  bool fused;

  static constexpr int WEIGHT_PACKS = sizeof(W) / sizeof(T);

  struct Operands {
    Packs residual;
    Pack weight[PACKS][WEIGHT_PACKS];
  };

  wb::ClusterSum cluster_sum;
  float squares = 0.f, per_element = __fdividef(1.f, message.hidden);

  // Apart from finish, so that these loads are in flight while the thread polls.
  __device__ __forceinline__ Operands load(const Tile& tile) const {
    Operands operands = {};
    if (!fused) return operands;
    if (residual) operands.residual = message.load(residual, tile);
#pragma unroll
    for (int k = 0; k < PACKS; ++k) {
#pragma unroll
      for (int w = 0; w < WEIGHT_PACKS; ++w) {
        const int skip = w * wb::PER_PACK<W>;
        operands.weight[k][w] =
            wb::load_pack(weight + tile.column[k] + skip, tile.count[k] - skip, message.aligned);
      }
    }
    return operands;
  }

  // The whole cluster calls this together. Packs that the tile lacks are zero in `sums`.
  __device__ __forceinline__ void finish(int step, Packs& sums, const Operands& operands) {
    const Tile tile = message.tile(step);
    if (!fused) return message.store(out, tile, sums);
#pragma unroll
    for (int k = 0; k < PACKS; ++k) {
      if (residual) sums.at[k] = add(sums.at[k], operands.residual.at[k]);
#pragma unroll
      for (const float z : wb::to_floats<T>(sums.at[k]).at) squares += z * z;
    }
    message.store(residual_out, tile, sums);
    if (tile.part < message.parts() - 1) return;

    const float scale = rsqrtf(cluster_sum(squares) * per_element + eps);
    squares = 0.f;
    normalise(tile, sums, operands, scale);
    // The row's earlier tiles come back from where this very thread stored them.
    for (int back = 1; back < message.parts(); ++back) {
      const Tile earlier = message.tile(step - back);
      normalise(earlier, message.load(residual_out, earlier), load(earlier), scale);
    }
  }

  __device__ __forceinline__ static Pack add(const Pack& a, const Pack& b) {
    Floats<T> sum = wb::to_floats<T>(a);
    const Floats<T> term = wb::to_floats<T>(b);
#pragma unroll
    for (int e = 0; e < PER_PACK; ++e) sum.at[e] += term.at[e];
    return wb::to_pack(sum);
  }

  __device__ __forceinline__ void normalise(const Tile& tile, const Packs& sums,
                                            const Operands& operands, float scale) const {
    Packs packs;
#pragma unroll
    for (int k = 0; k < PACKS; ++k) {
      Floats<T> z = wb::to_floats<T>(sums.at[k]);
#pragma unroll
      for (int e = 0; e < PER_PACK; ++e) {
        const Floats<W> gains = wb::to_floats<W>(operands.weight[k][e / wb::PER_PACK<W>]);
        z.at[e] = z.at[e] * scale * (gains.at[e % wb::PER_PACK<W>] + weight_bias);
      }
      packs.at[k] = wb::to_pack(z);
    }
    message.store(out, tile, packs);
  }
};
