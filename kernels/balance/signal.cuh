// The word in pinned memory that says who may touch a layer (workbench/balance/signal.py). Only
// its owner writes it, since a GPU has no atomics on that memory.
//
// The host may stop updates at any time, and a GPU that hands the layer back just then would undo
// that. So the host also sets the next word, which nobody else writes.
#pragma once

namespace layer_signal {

constexpr unsigned long long HOST_OWNS = 1, SKIPS_STATISTICS = 2, STOPPED = 1ull << 63;
constexpr int ITERATION_SHIFT = 2;
constexpr int STOP_WORD = 1;

}  // namespace layer_signal
