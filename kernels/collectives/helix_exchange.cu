// Helix all-to-all. The two fields are cut into tiles independently, and both move as bits.
#include "collectives/helix_trade.cuh"

__global__ void __launch_bounds__(512, 2)
    helix_exchange(wb::Launch launch, const char* o, const char* stats, char* o_out,
                   char* stats_out, wb::List<long> strides, int inner, int entries, int stats_lanes,
                   int steps, bool nested, int row_packs, int lanes, int depth, bool single,
                   int stats_words) {
  const Trade trade{entries * row_packs, row_packs, lanes, depth, stats_lanes, steps, single};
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
          if (trade.has(step, d)) write_pack(places.at[d], held[d]);
#pragma unroll
        for (int w = 0; w < 4; ++w)
          if (w < words.count) words.at[w] = held[DEPTH].word[w];
      });
}
