// Helix all-to-all for calls so small that the length of a thread's path is all that counts. A
// thread trades one pack with one peer, and an entry is its output's packs, then its statistics'.
//
// Buffer on each rank:  [data, escapes][block][thread]
// The data is its own flag, and its reader empties the place again. That place is next written two
// calls later, by a peer that has had our greeting for the call in between.
#include "collectives/escape.cuh"
#include "collectives/helix_fields.cuh"

__global__ void __launch_bounds__(256, 4)
    helix_small(wb::Launch launch, const char* o, const char* stats, char* o_out, char* stats_out,
                wb::List<long> strides, int inner, int entries, bool nested, int row_packs,
                int stats_words) {
  // Paired so that the peer's block of this index trades with us.
  const int size = launch.size(),
            peer = wb::settled((blockIdx.x % size + size - launch.rank()) % size);
  const unsigned index = blockIdx.x / size * blockDim.x + threadIdx.x;
  const unsigned entry_packs = row_packs + wb::ceil_div(stats_words, 4),
                 entry = index / entry_packs;
  const int pack = index % entry_packs, beyond = pack - row_packs;
  const bool idle = entry >= unsigned(entries);
  // Of statistics; a pack of the output counts as -1.
  const int words = wb::settled(idle ? 0 : beyond < 0 ? -1 : stats_words - 4 * beyond);
  const auto find = [&](const char* of_o, const char* of_stats, int field) WB_LAMBDA {
    const Field rows(beyond < 0 ? of_o : of_stats, strides, field + (beyond >= 0), {inner, nested},
                     peer);
    return reinterpret_cast<wb::u32*>(rows.row(entry)) + 4 * (beyond < 0 ? pack : beyond);
  };
  wb::u32 *const from = wb::settled(find(o, stats, 0)), *const to =
                                                            wb::settled(find(o_out, stats_out, 2));
  const unsigned place = wb::settled(blockIdx.x * blockDim.x + threadIdx.x);
  launch.settle();

  launch.wait_for_predecessor();  // earlier launches are done with the tensors and the epoch
  launch.release_successor();
  wb::phase("send");
  Pack held[1] = {}, apart = {};  // or a warp with both kinds of load waits for each in turn
  if (words < 0) held[0] = read_pack(from);
#pragma unroll
  for (int w = 0; w < 4; ++w)
    if (w < words && w < stats_words) apart.word[w] = from[w];
  wb::Comm comm = launch.enter();
  const bool remote = words != 0 && peer != comm.rank();
#pragma unroll
  for (int w = 0; w < 4; ++w) held[0].word[w] ^= apart.word[w];
  const auto slot = comm.buffer<Pack>() + place;
  const int escape = gridDim.x * blockDim.x;
  if (remote) send_bits(comm, peer, slot, escape, held[0]);
  comm.greet();

  wb::phase("receive");
  if (remote)
    receive_bits(comm, held, escape, [&](int) WB_LAMBDA { return wb::Expected{peer, slot}; });
  if (words < 0) write_pack(to, held[0]);
#pragma unroll
  for (int w = 0; w < 4; ++w)
    if (w < words && w < stats_words) to[w] = held[0].word[w];
  wb::phase("leave");
  comm.leave();  // no peer gets two calls ahead
}
