// The proxy transport's rings, as the kernel (ring.cuh) and the host thread (host/proxy.cpp) see
// them. workbench/onesided/mapped.py sizes the memory.
//
// A ring, in pinned words:  [completed, alone in its line][the thread's own line]
//                           [entry][4 words]  [entry][a word from which a value is copied]
//
// Descriptors are numbered without end, and number n lies in entry n % entries. Only words are
// stored atomically, so each holds 48 bits of the descriptor under 16 bits that count the ring's
// laps. The thread takes an entry when all four show the lap that it expects: no flag, and no
// fence between the words. A later lap than that means that the ring was overrun.
#pragma once
#include "device/platform.cuh"

namespace wb::detail {

constexpr int RING_COMPLETED = 0, RING_TAKEN = 16, RING_ENTRIES = 32;
constexpr int DESCRIPTOR_WORDS = 4, FIELD_BITS = 48;
constexpr u64 FIELD = (1ull << FIELD_BITS) - 1;

WB_VERB constexpr u64 ring_words(u64 entries) {
  return ceil_div<u64>(RING_ENTRIES + (DESCRIPTOR_WORDS + 1) * entries, 16) * 16;
}

// Counts from 1, so that a fresh ring is empty. A ring has 2^shift entries.
WB_VERB u64 lap_of(u64 number, int shift) { return ((number >> shift) + 1) << FIELD_BITS; }

struct Descriptor {
  u64 to, from;  // addresses; with is_value, `from` is the data
  u64 bytes;
  bool is_value, to_host, from_host;
  int peer, signal, counter;  // -1 for no signal, or no counter

  // A value's top 16 bits travel above its size.
  WB_VERB u64 field(int word) const {
    if (word == 0) return to;
    if (word == 1) return from & FIELD;
    if (word == 2) return is_value ? from >> FIELD_BITS << 8 | bytes : bytes;
    return u64(counter + 1) << 32 | u64(signal + 1) << 16 | peer << 8 | from_host << 2 |
           to_host << 1 | is_value;
  }

  WB_VERB static Descriptor from_fields(u64 to, u64 from, u64 bytes, u64 rest) {
    const bool is_value = rest & 1;
    return {to,
            is_value ? bytes >> 8 << FIELD_BITS | from : from,
            is_value ? bytes & 0xff : bytes,
            is_value,
            (rest & 2) != 0,
            (rest & 4) != 0,
            int(rest >> 8 & 0xff),
            int(rest >> 16 & 0xffff) - 1,
            int(rest >> 32) - 1};
  }
};

}  // namespace wb::detail
