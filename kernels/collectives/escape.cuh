// Any 16 bytes as a pack that Comm::send can carry, with no fence and nothing added on the wire.
//
// A word travels XORed with KEY, so that only the two NaNs KEY and KEY + 1 become 0 or 1. Both are
// sent as 1, and a second pack, which is otherwise neither written nor read, tells them apart.
#pragma once

constexpr wb::u32 KEY = 0x7fa57fa4;

__device__ __forceinline__ wb::u32 least_word(const wb::Pack& pack) {
  return min(min(pack.word[0], pack.word[1]), min(pack.word[2], pack.word[3]));
}

__device__ __forceinline__ void send_bits(const wb::Comm& comm, int peer,
                                          wb::Symmetric<wb::Pack> to,
                                          wb::Symmetric<wb::Pack> escape, const wb::Pack& pack) {
  wb::Pack wire, low_bits;
#pragma unroll
  for (int w = 0; w < 4; ++w) {
    wire.word[w] = max(pack.word[w] ^ KEY, 1u);
    low_bits.word[w] = 2 | pack.word[w];
  }
  comm.send(peer, to, wire);
  if (least_word(wire) == 1) comm.send(peer, escape, low_bits);
}

// What was sent, given the pack that Comm::receive found.
__device__ __forceinline__ wb::Pack received_bits(const wb::Comm& comm, int peer,
                                                  wb::Symmetric<wb::Pack> escape,
                                                  const wb::Pack& wire) {
  wb::Pack pack = wire;
  if (least_word(wire) == 1) {
    wb::Pack low_bits[1];
    comm.receive(low_bits, [&](int) WB_LAMBDA { return wb::Expected{peer, escape}; });
#pragma unroll
    for (int w = 0; w < 4; ++w)
      if (wire.word[w] == 1) pack.word[w] = low_bits[0].word[w] & 1;
  }
#pragma unroll
  for (int w = 0; w < 4; ++w) pack.word[w] ^= KEY;
  return pack;
}
