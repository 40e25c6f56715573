// A field of a Helix exchange: a row for each entry and rank, at any strides.
#pragma once

using wb::Pack;

// Entries lie along one axis or, if `nested`, along two with `inner` of them on the second.
struct Entries {
  unsigned outer, inner;
  __device__ __forceinline__ Entries(unsigned entry, unsigned inner, bool nested)
      : outer(nested ? entry / inner : 0), inner(nested ? entry % inner : entry) {}
};

// Field number `which` of a call. `strides` has three for each, in bytes: outer, inner and rank.
struct Field {
  char* base;
  long outer, inner, rank;

  __device__ __forceinline__ Field(const char* base, wb::List<long> strides, int which)
      : base(const_cast<char*>(base)),
        outer(strides[3 * which]),
        inner(strides[3 * which + 1]),
        rank(strides[3 * which + 2]) {}

  __device__ __forceinline__ char* row(Entries entry, int of_rank = 0) const {
    return base + entry.outer * outer + entry.inner * inner + of_rank * rank;
  }
};
