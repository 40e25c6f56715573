// What counting and routing share: a histogram of ids, and the update of the statistics.
#pragma once

// The id at `index`, or -1 if it is past `end` or names no expert.
__device__ __forceinline__ int expert_at(const T* ids, int index, int end, int experts) {
  const T id = index < end ? ids[index] : -1;
  return id >= 0 && id < experts ? int(id) : -1;
}

// A thread's next few ids. They are loaded together, as each takes a trip to memory.
struct Batch {
  static constexpr int SIZE = 8;
  int expert[SIZE];

  __device__ __forceinline__ void load(const T* ids, int from, int end, int experts) {
#pragma unroll
    for (int i = 0; i < SIZE; ++i)
      expert[i] = expert_at(ids, from + i * blockDim.x + threadIdx.x, end, experts);
  }

  // Adds ids[from .. end) to `histogram`, in shared memory. The first batch is loaded already.
  __device__ __forceinline__ void count(int* histogram, const T* ids, int from, int end,
                                        int experts) {
    const int step = SIZE * blockDim.x;
    for (; from < end; from += step) {
      Batch next;
      next.load(ids, from + step, end, experts);
#pragma unroll
      for (int i = 0; i < SIZE; ++i) {
        if (expert[i] >= 0) atomicAdd(histogram + expert[i], 1);
        expert[i] = next.expert[i];
      }
    }
  }
};

// Adds one chunk to a step's count. Either of `count` and `load` may be null.
struct Tally {
  int* count;
  float* load;
  int experts;
  float decay;
  bool first, last;
  int count_before = 0;
  float load_before = 0;

  // Called early for a thread's first expert, so that the update at the end waits for nothing.
  __device__ __forceinline__ void fetch(int expert) {
    if (!count || expert >= experts) return;
    if (!first) count_before = count[expert];
    if (last && load) load_before = load[expert];
  }

  template <class InChunk>
  __device__ __forceinline__ void add(InChunk in_chunk) {
    for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) {
      const int total = count_before + in_chunk(expert);
      count[expert] = total;
      // Two roundings, as torch and the emulator make them.
      if (last && load) load[expert] = __fadd_rn(__fmul_rn(decay, load_before), float(total));
      fetch(expert + blockDim.x);
    }
  }
};
