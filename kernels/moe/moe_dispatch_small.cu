// MoE dispatch of at most 128 tokens to at most 32 ranks, where the length of a thread's path is
// what counts. It fills the slot as moe_dispatch.cu does, and reuse is safe for the same reasons.
//
// Every warp finds all rows by itself, with votes. Block 0 needs no fence: it tells every peer
// which tokens are coming, in notes that are their own flag, and marks the unused rows while the
// others still meet. In the next blocks a thread puts one id and weight, and in the rest a warp one
// run.
#include "moe/payload.cuh"

constexpr int MOST_CHUNKS = 4, NOTE_BLOCK = 0;

// A bit for each rank that has one of the token's experts.
__device__ __forceinline__ wb::u32 ranks_of(const int* ids, bool exists, int top_k, int experts,
                                            int rank_experts) {
  wb::u32 ranks = 0;
#pragma unroll
  for (int first = 0; first < top_k; first += 4) {
    const Pack four = wb::load_pack(ids + first, exists ? top_k - first : 0, top_k % 4 == 0);
#pragma unroll
    for (int k = 0; k < 4; ++k)
      if (first + k < top_k && four.word[k] < wb::u32(experts))
        ranks |= 1u << four.word[k] / rank_experts;
  }
  return exists ? ranks : 0;
}

__global__ void __launch_bounds__(256, 4)
    moe_dispatch_small(wb::Launch launch, const Pack* x, const char* scales, const int* ids,
                       const float* weights, wb::u32* targets, Chunk* chunks_here, int* counts,
                       wb::List<long> areas, int tokens, int max_tokens, int experts,
                       int rank_experts, int top_k, int packs, int scale_bytes, int depth,
                       bool quantize, bool new_shape, int halves) {
  const int size = launch.size(), chunk_count = wb::ceil_div(max_tokens, 32);
  const int lane = wb::settled(threadIdx.x % 32), warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const Payload payload{x, scales, packs, scale_bytes, depth, quantize};
  const unsigned first_run_block = 1 + wb::ceil_div<unsigned>(max_tokens * top_k, blockDim.x);
  const unsigned own_choice = (blockIdx.x - 1) * blockDim.x + threadIdx.x;
  const bool chooses = blockIdx.x != NOTE_BLOCK && blockIdx.x < first_run_block && halves & SEND;
  const int choice = wb::settled(chooses && own_choice < tokens * top_k ? int(own_choice) : -1);
  Payload::Run run = payload.find((blockIdx.x - first_run_block) * warps + warp);
  if (blockIdx.x < first_run_block || run.token >= tokens || !(halves & SEND)) run.token = -1;
  run.token = wb::settled(run.token), run.first = wb::settled(run.first);
  const Pack* const values = wb::settled(payload.start_of(run));
  const int* const own_ids = wb::settled(ids + lane * top_k);
  const int from_own_token = wb::settled(halves & SEND ? tokens - lane : 0);
  launch.settle();

  launch.wait_for_predecessor();  // earlier launches are done with the tensors and the epoch
  launch.release_successor();
  wb::phase("plan");
  if (run.token >= 0) payload.load(run, values);
  wb::Comm comm = launch.enter();
  const int rank = comm.rank();
  const auto area = [&](Area which) WB_LAMBDA { return comm.registered<char>() + areas[which]; };

  int id = -1;
  float weight = 0.f;
  if (choice >= 0) id = ids[choice], weight = weights[choice];

  wb::u32 ranks[MOST_CHUNKS];  // of this lane's token in each chunk
#pragma unroll
  for (int c = 0; c < MOST_CHUNKS; ++c)
    if (c < chunk_count)
      ranks[c] =
          ranks_of(own_ids + 32 * c * top_k, 32 * c < from_own_token, top_k, experts, rank_experts);
  // The whole warp asks about one peer.
  const auto chunk_for = [&](int peer, int token) WB_LAMBDA {
    Chunk found = {};
#pragma unroll
    for (int c = 0; c < MOST_CHUNKS; ++c) {
      if (c >= chunk_count) continue;
      const wb::u32 going = __ballot_sync(~0u, ranks[c] >> peer & 1);
      if (c == 0 || c <= token / 32) found = {going, found.before + __popc(found.going)};
    }
    return found;
  };
  const auto row_at = [&](int peer, int token) WB_LAMBDA {
    const int own_row = chunk_for(peer, token).row_of(token);
    return own_row < 0 ? -1 : rank * max_tokens + own_row;
  };

  if (blockIdx.x == NOTE_BLOCK) {
    // A warp for each peer, and a lane for each chunk. No word of a note is zero.
    const auto note = [&](int source) WB_LAMBDA {
      return area(NOTES).as<Pack>() + (source * chunk_count + lane);
    };
    for (int peer = warp; halves & SEND && peer < size; peer += warps) {
      const Chunk own = chunk_for(peer, 32 * lane);
      if (lane >= chunk_count) continue;
      comm.send(peer, note(rank),
                Pack(own.going << 16 | 1, own.going | 1, own.before + 1, tokens + 1));
      targets[lane * size + peer] = own.going;
      if (lane == chunk_count - 1) counts[2 * size + peer] = own.before + __popc(own.going);
    }
    comm.greet();
    for (int peer = warp; halves & RECEIVE && peer < size; peer += warps) {
      Pack got[1] = {};
      comm.receive(got, [&](int) WB_LAMBDA {
        return wb::Expected{lane < chunk_count ? peer : -1, note(peer)};
      });
      const Chunk theirs{got[0].word[0] >> 16 | (got[0].word[1] & 0xffff0000),
                         int(got[0].word[2] - 1)};
      const int total = __shfl_sync(~0u, theirs.before + __popc(theirs.going), chunk_count - 1);
      if (lane < chunk_count) chunks_here[lane * size + peer] = theirs;
      if (lane == 0) counts[peer] = total, counts[size + peer] = got[0].word[3] - 1;
      mark_unused(comm, area, top_k, peer * max_tokens + total, (peer + 1) * max_tokens, lane, 32);
    }
  } else {
    // Rows of another length lie across those of other sources, which may still be combined from.
    if (new_shape && halves & SEND) comm.meet(0);
    wb::phase("put");
    if (run.token >= 0) {
      payload.put(comm, run, area(VALUES), area(SCALES),
                  [&](int peer) WB_LAMBDA { return row_at(peer, run.token); });
    }
    if (chooses) {
      const int token = wb::u32(max(choice, 0)) / top_k, k = wb::u32(choice) % top_k;
      if (wb::u32(id) >= wb::u32(experts)) id = -1;
#pragma unroll(WB_RANKS < 8 ? WB_RANKS : 8)
      for (int peer = 0; peer < size; ++peer) {
        const int row = row_at(peer, token);
        const bool goes = row >= 0 && choice >= 0;
        comm.store_if(goes, peer, area(IDS).as<int>() + (row * top_k + k), id);
        comm.store_if(goes, peer, area(WEIGHTS).as<float>() + (row * top_k + k), weight);
        comm.store_if(goes && k == 0, peer, area(SOURCES).as<int>() + row, token);
      }
    }
    wb::phase("meet");
    // What the peers' blocks of this index put, in this launch or before, has landed.
    if (halves & RECEIVE) comm.meet(1);
  }
  wb::phase("leave");
  comm.leave();  // no peer gets two calls ahead
}
