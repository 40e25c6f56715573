// Which replica of an expert takes its k-th occurrence.
//
// Table (workbench/balance/routing.py):
//   [expert]           replicas << 16 | WEIGHTED | where its replicas start
//   [experts + place]  the end of this replica's share << 16 | its slot
#pragma once

using wb::u32;

constexpr u32 WEIGHTED = 1u << 15;
constexpr u32 GOLDEN_TURN = 0x9E3779B9;  // its multiples cover the circle most evenly

__device__ __forceinline__ int slot_of(const u32* table, int experts, int expert, u32 occurrence,
                                       u32 offset, u32 ranks) {
  const u32 entry = table[expert], replicas = entry >> 16;
  const u32* own = table + experts + (entry & (WEIGHTED - 1));
  if (replicas == 1) return own[0] & 0xffff;
  if (!(entry & WEIGHTED)) return own[(occurrence + offset) % replicas] & 0xffff;
  const u32 point = (occurrence * GOLDEN_TURN + offset * (~0u / ranks)) >> 17;
  u32 replica = 0;
  while (replica + 1 < replicas && point >= own[replica] >> 16) ++replica;
  return own[replica] & 0xffff;
}
