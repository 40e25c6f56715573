// Clusters: neighbouring blocks that run together and can write each other's shared memory.
// Before Hopper a cluster is one block.
#pragma once
#include "device/settled.cuh"
#include "device/warp.cuh"

#if __CUDA_ARCH__ >= 900
#define WB_HOPPER
#endif

namespace wb {

WB_VERB int cluster_blocks() { return WB_CLUSTER; }
WB_VERB int cluster_count() { return gridDim.x / cluster_blocks(); }
WB_VERB int cluster_index() { return blockIdx.x / cluster_blocks(); }
WB_VERB int cluster_threads() { return cluster_blocks() * blockDim.x; }
WB_VERB int thread_in_cluster() { return blockIdx.x % cluster_blocks() * blockDim.x + threadIdx.x; }

// Orders every earlier access of the cluster's threads before every later one.
WB_VERB void cluster_sync() {
#ifdef WB_HOPPER
  asm volatile("barrier.cluster.arrive;\n barrier.cluster.wait;" ::: "memory");
#else
  __syncthreads();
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
  struct WithLargest {
    float sum, largest;
  };

  struct Nothing {
    WB_VERB void operator()() const {}
  };

  // With `now` false it takes no shared memory, unless open() follows. It is quicker where the
  // cluster's `warps` are a constant.
  WB_VERB explicit ClusterSum(bool now = true, u32 warps = 0)
      : lane(threadIdx.x % 32),
        warp(u32(thread_in_cluster()) / 32),
        warps(warps ? warps : u32(cluster_threads()) / 32) {
    if (now) open(), wait_until_open();
  }

  // Waits for nothing, so it fits behind a load. No cluster_sync() may come before the first sum.
  WB_VERB void open() {
#if defined(WB_HOPPER) && WB_CLUSTER > 1
    here = __cvta_generic_to_shared(&board());
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(there)
        : "r"(here), "r"(min(lane, WB_CLUSTER - 1)));
    to = there + sizeof(Board::arrived) + 4 * warp, from = here + 4 * (lane % 4);
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;\n mbarrier.init.shared::cta.b64 [%0 + 8], 1;" ::
              "r"(here)
          : "memory");
    }
    // The fence releases just the mbarriers. A releasing arrival would wait for global accesses.
    asm volatile("fence.mbarrier_init.release.cluster;\n barrier.cluster.arrive.relaxed;" ::
                     : "memory");
    is_opening = true;
#endif
  }

  // Every block's mbarriers are there before any is used. The first sum waits for that by itself.
  WB_VERB void wait_until_open() {
#if defined(WB_HOPPER) && WB_CLUSTER > 1
    if (is_opening) asm volatile("barrier.cluster.wait;" ::: "memory");
    is_opening = false;
#endif
  }

  // Keeps its addresses in registers, for a kernel that goes on to Launch::settle().
  WB_VERB void settle() {
    lane = settled(lane), warp = settled(warp), warps = settled(warps);
#if defined(WB_HOPPER) && WB_CLUSTER > 1
    here = settled(here), there = settled(there), to = settled(to), from = settled(from);
#endif
  }

  // `meanwhile` runs while the warps' sums are on their way.
  template <class Meanwhile = Nothing>
  WB_VERB float operator()(float value, Meanwhile meanwhile = {}) {
    return reduce<false>(value, 0.f, meanwhile).sum;
  }

  // Also finds the largest `magnitude`, in the same round. None may be negative.
  template <class Meanwhile = Nothing>
  WB_VERB WithLargest with_largest(float value, float magnitude, Meanwhile meanwhile = {}) {
    return reduce<true>(value, magnitude, meanwhile);
  }

 private:
  static constexpr int MOST_WARPS = 256;
  struct alignas(16) Board {
    u64 arrived[2];
    float sums[2][MOST_WARPS];
    u32 largest[2][MOST_WARPS];
  };
  u32 lane, warp, warps, round = 0;
  bool is_opening = false;

  template <bool LARGEST, class Meanwhile>
  WB_VERB WithLargest reduce(float value, float magnitude, Meanwhile meanwhile) {
    wait_until_open();
    u32 largest = LARGEST ? warp_largest(__float_as_uint(magnitude)) : 0;
    const u32 row = round % 2;
    hand_over<LARGEST>(row, warp_sum(value), largest);
    meanwhile();
    wait_for_all(row);
    ++round;
    // Four lanes read eight sums each, which is quicker than three more shuffles.
    float sums[8];
#pragma unroll
    for (u32 i = 0; i < 8; ++i)
      sums[i] = 4 * i + 3 < warps || 4 * i + lane % 4 < warps ? own_column(row)[4 * i] : 0.f;
    float total =
        ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
    if (LARGEST && lane < warps) largest = own_board().largest[row][lane];
    if (__builtin_expect(warps > 32, false)) {
#pragma unroll 1
      for (u32 other = 32 + lane % 4; other < warps; other += 4) {
        total += own_board().sums[row][other];
        if (LARGEST) largest = max(largest, own_board().largest[row][other]);
      }
    }
    total += __shfl_xor_sync(~0u, total, 1);
    total += __shfl_xor_sync(~0u, total, 2);
    return {total, LARGEST ? __uint_as_float(warp_largest(largest)) : 0.f};
  }

  WB_VERB static Board& board() {
    __shared__ Board of_block;
    return of_block;
  }

#if defined(WB_HOPPER) && WB_CLUSTER > 1
  u32 here, there;  // the board of this block, and of the block that this lane writes to
  u32 to, from;     // this warp's place there, and the board here, moved by this lane's column

  WB_VERB Board& own_board() const { return *static_cast<Board*>(__cvta_shared_to_generic(here)); }
  WB_VERB const float* own_column(u32 row) const {
    return static_cast<float*>(__cvta_shared_to_generic(from + sizeof(Board::arrived))) +
           row * MOST_WARPS;
  }

  WB_VERB void send(u32 row, u32 table_row, u32 word) const {
    asm volatile(
        "{ .reg .pred p; setp.lt.u32 p, %3, %4;\n"
        "  @p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2]; }" ::
            "r"(to + 4 * MOST_WARPS * table_row),
        "r"(word), "r"(there + 8 * row), "r"(lane), "n"(WB_CLUSTER)
        : "memory");
  }

  template <bool LARGEST>
  WB_VERB void hand_over(u32 row, float sum, u32 largest) const {
    send(row, row, __float_as_uint(sum));
    if (LARGEST) send(row, 2 + row, largest);
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.relaxed.cta.shared::cta.b64 _, [%0], %1;" ::"r"(
                       here + 8 * row),
                   "r"(warps * (LARGEST ? 8 : 4))
                   : "memory");
    }
  }

  // Needs no deadline: the cluster's warps all get here, since their own waits are bounded.
  WB_VERB void wait_for_all(u32 row) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "  again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "  @!done bra again; }" ::"r"(here + 8 * row),
        "r"(round / 2 % 2)
        : "memory");
  }
#else
  WB_VERB Board& own_board() const { return board(); }
  WB_VERB const float* own_column(u32 row) const { return board().sums[row] + lane % 4; }

  template <bool LARGEST>
  WB_VERB void hand_over(u32 row, float sum, u32 largest) const {
    if (lane == 0) board().sums[row][warp] = sum;
    if (LARGEST && lane == 0) board().largest[row][warp] = largest;
  }

  WB_VERB void wait_for_all(u32) const {
    __syncthreads();  // every warp's sum is written before any is read
  }
#endif
};

}  // namespace wb
