// Fenced steps: a large message goes through a buffer so small that it stays in L2, with plain
// stores and a barrier after each step. Nothing has to be cleared, as it has in lamport.cuh.
//
// A block works only with the blocks of the same index on its peers, and its slots take turns:
//
//   step        s                      s + 1                  s + 2
//   sender      puts slot 0, barrier   puts slot 1, barrier   puts slot 0 again
//   reader                   barrier   reads slot 0, barrier  reads slot 1
//
// The first barrier orders the puts before the reads, and the second the reads before the reuse.
// A chunk of 2 KiB is what a warp moves in one go: four packs for each lane, in flight together.
#pragma once

using wb::Pack;
constexpr int DEPTH = 4, CHUNK_PACKS = 32 * DEPTH;
constexpr long CHUNK_BYTES = CHUNK_PACKS * sizeof(Pack);

__device__ __forceinline__ int warp_index() { return threadIdx.x / 32; }
__device__ __forceinline__ int warp_count() { return blockDim.x / 32; }

// Holds the first `bytes` bytes from somewhere, or a whole chunk's if there are more. Tensors
// that are too large for L2 are `streamed`, which leaves it to the buffer.
struct Chunk {
  long bytes;
  bool streamed;
  Pack held[DEPTH] = {};

  __device__ __forceinline__ explicit Chunk(long bytes, bool streamed = false)
      : bytes(bytes), streamed(streamed) {}
  __device__ __forceinline__ static int pack(int i) { return i * 32 + threadIdx.x % 32; }
  __device__ __forceinline__ static long offset(int i) { return pack(i) * long(sizeof(Pack)); }
  __device__ __forceinline__ long left(int i) const { return bytes - offset(i); }
  __device__ __forceinline__ bool is_whole(const void* at) const {
    return bytes >= CHUNK_BYTES && wb::u64(at) % sizeof(Pack) == 0;
  }

  __device__ __forceinline__ void load(const char* from) {
    if (is_whole(from)) {
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) held[i] = wb::read_pack(from + offset(i), streamed);
    } else {
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) held[i] = wb::load_bytes(from + offset(i), left(i));
    }
  }

  __device__ __forceinline__ void store(char* to) const {
    if (is_whole(to)) {
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) wb::write_pack(to + offset(i), held[i], streamed);
    } else {
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) wb::store_bytes(to + offset(i), held[i], left(i));
    }
  }

  // In symmetric memory the last pack moves whole.
  __device__ __forceinline__ void get(const wb::Comm& comm, int peer, wb::Symmetric<Pack> from) {
#pragma unroll
    for (int i = 0; i < DEPTH; ++i)
      if (left(i) > 0) held[i] = comm.load(peer, from + pack(i));
  }

  __device__ __forceinline__ void put(const wb::Comm& comm, int peer,
                                      wb::Symmetric<Pack> to) const {
#pragma unroll
    for (int i = 0; i < DEPTH; ++i)
      if (left(i) > 0) comm.store(peer, to + pack(i), held[i]);
  }
};
