// Clusters: neighbouring blocks that run together and can write each other's shared memory.
// Before Hopper a cluster is one block.
#pragma once
#include "device/platform.cuh"

#if !defined(WB_EMULATED) && __CUDA_ARCH__ >= 900
#define WB_HOPPER
#endif

namespace wb {

WB_VERB int cluster_blocks() {
#ifdef WB_EMULATED
  return wb_cluster_blocks();
#else
  return WB_CLUSTER;
#endif
}
WB_VERB int cluster_count() { return gridDim.x / cluster_blocks(); }
WB_VERB int cluster_index() { return blockIdx.x / cluster_blocks(); }
WB_VERB int cluster_threads() { return cluster_blocks() * blockDim.x; }
WB_VERB int thread_in_cluster() { return blockIdx.x % cluster_blocks() * blockDim.x + threadIdx.x; }

// Orders every earlier access of the cluster's threads before every later one.
WB_VERB void cluster_sync() {
#if defined(WB_EMULATED)
  wb_sync_cluster();
#elif defined(WB_HOPPER)
  asm volatile("barrier.cluster.arrive;\n barrier.cluster.wait;" ::: "memory");
#else
  __syncthreads();
#endif
}

// Every lane gets the same bits.
WB_VERB float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// The largest of the warp's words, in every lane.
WB_VERB u32 warp_largest(u32 word) {
#ifdef WB_EMULATED
  for (int distance = 16; distance > 0; distance /= 2)
    word = max(word, __shfl_xor_sync(~0u, word, distance));
  return word;
#else
  return __reduce_max_sync(~0u, word);
#endif
}

// Sums one float per thread over the cluster, any number of times; all threads get the same bits.
// Blocks are whole warps. Make one per kernel, with all threads, best before the dependency wait.
//
// Each warp hands its sum to every block. Rounds alternate between two rows: a warp gets to round
// n + 2 only when all have sent round n + 1, and so have read round n. On Hopper the hand-over is
// st.async, counted by an mbarrier, which unlike a cluster barrier does not wait for the thread's
// global stores to drain.
class ClusterSum {
 public:
  WB_VERB ClusterSum() {
#if defined(WB_HOPPER) && WB_CLUSTER > 1
    if (threadIdx.x < 2) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;\n fence.mbarrier_init.release.cluster;" ::"r"(
              shared_address(&board().arrived[threadIdx.x]))
          : "memory");
    }
    cluster_sync();  // every block's mbarriers exist before a neighbour signals them
#endif
  }

  WB_VERB float operator()(float value) {
    const int lane = threadIdx.x % 32, warps = cluster_threads() / 32;
    float* row = board().sums[round % 2];
    hand_over(row + thread_in_cluster() / 32, warp_sum(value), lane, warps);
    ++round;
    float total = 0.f;
#pragma unroll 1
    for (int warp = lane; warp < warps; warp += 32) total += row[warp];
    return warp_sum(total);
  }

 private:
  struct Board {
    u64 arrived[2];
    float sums[2][256];
  };
  u32 round = 0;

#ifdef WB_EMULATED
  WB_VERB static Board& board() {
    static const char key = 0;
    return *static_cast<Board*>(wb_shared(&key, sizeof(Board)));
  }
#else
  WB_VERB static Board& board() {
    __shared__ Board of_block;
    return of_block;
  }
#endif

#if defined(WB_EMULATED)
  WB_VERB void hand_over(float* slot, float sum, int lane, int) {
    if (lane < cluster_blocks()) *static_cast<float*>(wb_shared_of_block(slot, lane)) = sum;
    cluster_sync();  // every warp's sum is in every block before any is read
  }
#elif defined(WB_HOPPER) && WB_CLUSTER > 1
  WB_VERB static u32 shared_address(const void* pointer) {
    return __cvta_generic_to_shared(pointer);
  }

  WB_VERB void hand_over(float* slot, float sum, int lane, int warps) {
    const u32 arrived = shared_address(&board().arrived[round % 2]);
    if (lane < WB_CLUSTER) {
      asm volatile(
          "{ .reg .u32 slot, arrived;\n"
          "  mapa.shared::cluster.u32 slot, %0, %2;\n"
          "  mapa.shared::cluster.u32 arrived, %1, %2;\n"
          "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [slot], %3, [arrived]; "
          "}" ::"r"(shared_address(slot)),
          "r"(arrived), "r"(lane), "f"(sum)
          : "memory");
    }
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.arrive.expect_tx.relaxed.cta.shared::cta.b64 _, [%0], %1;" ::"r"(arrived),
          "r"(warps * 4)
          : "memory");
    }
    // Needs no deadline: the cluster's warps all get here, since their own waits are bounded.
    asm volatile(
        "{ .reg .pred done;\n"
        "  again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "  @!done bra again; }" ::"r"(arrived),
        "r"(round / 2 % 2)
        : "memory");
  }
#else
  WB_VERB void hand_over(float* slot, float sum, int lane, int) {
    if (lane == 0) *slot = sum;
    __syncthreads();  // every warp's sum is written before any is read
  }
#endif
};

}  // namespace wb
