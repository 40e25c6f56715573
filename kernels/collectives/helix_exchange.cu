// Helix all-to-all. The two fields are cut into tiles independently, and both move as bits.
// With `direct`, every rank's o_out lies `o_offset` into the registered window, at the same
// strides.
#include "collectives/helix_trade.cuh"

__global__ void __launch_bounds__(512, 2)
    helix_exchange(wb::Launch launch, const char* o, const char* stats, char* o_out,
                   char* stats_out, wb::List<long> strides, int inner, int entries, int stats_lanes,
                   int steps, long o_offset, bool nested, int row_packs, int lanes, int depth,
                   int pace, int stats_words, bool direct) {
  const Trade trade{entries * row_packs, row_packs, lanes, depth, stats_lanes, steps, pace, direct};
  const auto field = [&](const char* base, int which) WB_LAMBDA {
    return Field(base, strides, which, {inner, nested}, trade.peer());
  };
  const auto find_statistics = [&](const Field& rows, int step) WB_LAMBDA {
    const unsigned index = trade.tile(step) * stats_lanes + trade.lane();
    const unsigned in_row = wb::ceil_div(stats_words, 4), entry = index / in_row;
    const int first = index % in_row * 4;
    const bool has = trade.lane() < stats_lanes && entry < unsigned(entries);
    return Words{reinterpret_cast<wb::u32*>(rows.row(entry)) + first,
                 !has               ? 0
                 : stats_words <= 4 ? stats_words
                                    : min(stats_words - first, 4)};
  };

  trade.run(
      launch, field(o, 0),
      [&](int step) WB_LAMBDA { return find_statistics(field(stats, 1), step); },
      [&](int step, auto receive) WB_LAMBDA {
        const Trade::Places places = trade.find(field(o_out, 2), step);
        const Words words = find_statistics(field(stats_out, 3), step);
        const Held& held = receive();
#pragma unroll
        for (int d = 0; d < DEPTH; ++d)
          if (trade.has(step, d) && (!direct || trade.peer() == launch.rank()))
            write_pack(places.at[d], held[d], pace == STREAMED);
#pragma unroll
        for (int w = 0; w < 4; ++w)
          if (w < words.count) words.at[w] = held[DEPTH].word[w];
      },
      [&](const wb::Comm& comm, int step, const Held& held) WB_LAMBDA {
        const Trade::Places places =
            trade.find(Field(o_out, strides, 2, {inner, nested}, comm.rank()), step);
#pragma unroll
        for (int d = 0; d < DEPTH; ++d) {
          const long offset = o_offset + (reinterpret_cast<char*>(places.at[d]) - o_out);
          if (trade.has(step, d))
            comm.store(trade.peer(), (comm.registered<char>() + offset).as<Pack>(), held[d]);
        }
      });
}
