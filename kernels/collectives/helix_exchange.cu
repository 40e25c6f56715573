// Helix all-to-all. A block is one end of a channel: it trades its share of the packs with the
// block of the same index on one peer. An entry is its output's packs, then its statistics'.
//
// Buffer on each rank:  [block][data, escapes][pack of a lap]
// The data is its own flag, and its reader empties the place again. A share that is longer than a
// lap reuses the places, after a meeting that the reader came to with them emptied.
#include "collectives/escape.cuh"
#include "collectives/helix_fields.cuh"

constexpr int DEPTH = 4;  // the most packs that a thread has in flight

// A pack's place in a tensor: 16 aligned bytes of an output, or `words` words of statistics.
struct Piece {
  char* at;
  int words;

  __device__ __forceinline__ Pack load() const {
    Pack pack = {};
    if (words == 0) pack = *reinterpret_cast<const Pack*>(at);
#pragma unroll
    for (int w = 0; w < 4; ++w)
      if (w < words) pack.word[w] = reinterpret_cast<const wb::u32*>(at)[w];
    return pack;
  }

  __device__ __forceinline__ void store(const Pack& pack) const {
    if (words == 0) *reinterpret_cast<Pack*>(at) = pack;
#pragma unroll
    for (int w = 0; w < 4; ++w)
      if (w < words) reinterpret_cast<wb::u32*>(at)[w] = pack.word[w];
  }
};

// With `single`, no thread has more than one pack, and it finds that before the dependency wait.
__global__ void __launch_bounds__(256, 4)
    helix_exchange(wb::Launch launch, const char* o, const char* stats, char* o_out,
                   char* stats_out, wb::List<long> strides, int inner, bool nested, int o_packs,
                   int stats_words, int packs, int share, int lap, int depth, bool single) {
  const int size = launch.size(), threads = blockDim.x;
  const int peer = (blockIdx.x % size + size - launch.rank()) % size;
  const bool remote = peer != launch.rank();
  const int begin = blockIdx.x / size * share, count = min(packs - begin, share);
  const Field sent[] = {{o, strides, 0}, {stats, strides, 1}};
  const Field received[] = {{o_out, strides, 2}, {stats_out, strides, 3}};
  const auto find = [&](const Field(&fields)[2], int index) WB_LAMBDA {
    const unsigned entry_packs = o_packs + wb::ceil_div(stats_words, 4);
    const Entries entry(unsigned(begin + index) / entry_packs, inner, nested);
    const int pack = unsigned(begin + index) % entry_packs, beyond = pack - o_packs;
    if (beyond < 0) return Piece{fields[0].row(entry, peer) + pack * 16, 0};
    return Piece{fields[1].row(entry, peer) + beyond * 16,
                 stats_words <= 4 ? stats_words : min(stats_words - 4 * beyond, 4)};
  };
  const Piece source = find(sent, threadIdx.x), target = find(received, threadIdx.x);

  launch.wait_for_predecessor();  // earlier launches are done with the tensors and the epoch
  launch.release_successor();
  wb::phase("send");
  Pack held[DEPTH];
  const bool has_one = single && int(threadIdx.x) < count;
  if (has_one) held[0] = source.load();
  wb::Comm comm = launch.enter();
  const auto slots = comm.buffer<Pack>() + blockIdx.x * 2 * lap, escapes = slots + lap;
  if (has_one && remote) send_bits(comm, peer, slots + threadIdx.x, escapes + threadIdx.x, held[0]);
  comm.greet();
  if (has_one) {
    wb::phase("receive");
    Pack one[1] = {held[0]};
    if (remote) {
      comm.receive(one, [&](int) WB_LAMBDA { return wb::Expected{peer, slots + threadIdx.x}; });
      one[0] = received_bits(comm, peer, escapes + threadIdx.x, one[0]);
    }
    target.store(one[0]);
  }

  for (int done = 0; !single && done < count; done += lap) {
    if (done > 0) {
      wb::phase("meet");
      const auto is_peer = [&](int other) WB_LAMBDA { return other == peer; };
      comm.meet(done / lap, is_peer);  // the peer has emptied the last lap's places
      wb::phase("send");
    }
    const int end = min(count - done, lap);
    for (int first = threadIdx.x; first < end; first += depth * threads) {
#pragma unroll
      for (int d = 0, i = first; d < DEPTH; ++d, i += threads)
        if (d < depth && i < end) held[d] = find(sent, done + i).load();
#pragma unroll
      for (int d = 0, i = first; d < DEPTH; ++d, i += threads) {
        if (d >= depth || i >= end) continue;
        if (remote) send_bits(comm, peer, slots + i, escapes + i, held[d]);
        else find(received, done + i).store(held[d]);
      }
    }

    wb::phase("receive");
    for (int first = threadIdx.x; remote && first < end; first += depth * threads) {
      comm.receive(held, [&](int d) WB_LAMBDA {
        const int i = first + d * threads;
        return wb::Expected{d < depth && i < end ? peer : -1, slots + i};
      });
#pragma unroll
      for (int d = 0, i = first; d < DEPTH; ++d, i += threads)
        if (d < depth && i < end)
          find(received, done + i).store(received_bits(comm, peer, escapes + i, held[d]));
    }
  }
  wb::phase("leave");
  comm.leave();  // no peer gets two calls ahead
}
