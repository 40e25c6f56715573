// How a combine's warps share out the returned rows, in the terms of collectives/epilogue.cuh.
//
// A unit is 32 packs of a token. Under the norm a cluster takes a token at a time, in `depth`
// steps; most rows need one. Without it `depth` is 0, and each warp goes its own way.
#pragma once
#include "moe/slot.cuh"

struct Returns {
  struct Packs {
    Pack at[1];
  };
  struct Tile {
    long element[1];
    int column[1], count[1], part;
  };
  static constexpr bool aligned = true, streamed = false;

  int hidden, token_units, depth;
  int step, token, pack;  // where this thread stands

  // The unit that one of the grid's `warps` adds in a step. A cluster's warps get the same token.
  __device__ __forceinline__ unsigned unit_of(unsigned step, unsigned warp, unsigned warps) const {
    if (depth <= 1) return step * warps + warp;
    const unsigned team = token_units / depth;
    return (step / depth * warps + warp - warp % team) * depth + step % depth * team + warp % team;
  }

  __device__ __forceinline__ int parts() const { return max(depth, 1); }
  __device__ __forceinline__ int row(int) const { return token; }

  // Of this step, or of an earlier one of the same token.
  __device__ __forceinline__ Tile tile(int at) const {
    const int column = (pack - (step - at) * (token_units / parts() * 32)) * wb::PER_PACK<T>;
    return {{long(token) * hidden + column}, {column}, {hidden - column}, at % parts()};
  }

  __device__ __forceinline__ Packs load(const T* from, const Tile& tile) const {
    return {wb::load_pack(from + tile.element[0], tile.count[0], aligned)};
  }
  __device__ __forceinline__ void store(T* to, const Tile& tile, const Packs& packs) const {
    wb::store_pack(to + tile.element[0], packs.at[0], tile.count[0], aligned);
  }
};
