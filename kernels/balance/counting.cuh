// What counting and routing share: a histogram of ids.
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
