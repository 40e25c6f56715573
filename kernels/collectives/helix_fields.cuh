// A field of a Helix call: a row for each entry and rank, at any strides.
#pragma once

using wb::Pack;

// Through uint4, since behind a stride in bytes the compiler splits the copy of a Pack into words.
__device__ __forceinline__ Pack read_pack(const void* from) {
  const uint4 words = *static_cast<const uint4*>(from);
  return {words.x, words.y, words.z, words.w};
}
__device__ __forceinline__ void write_pack(void* to, const Pack& pack) {
  *static_cast<uint4*>(to) = uint4{pack.word[0], pack.word[1], pack.word[2], pack.word[3]};
}

// Entries lie along one axis or, if `nested`, along two with `inner` of them on the second.
struct Entries {
  int inner;
  bool nested;
};

// One rank's rows of field number `which`. `strides` has three for each field, in bytes: for the
// outer entries, the inner ones and the ranks.
class Field {
 public:
  __device__ __forceinline__ Field(const char* base, wb::List<long> strides, int which,
                                   Entries entries, int rank = 0)
      : base(const_cast<char*>(base) + rank * strides[3 * which + 2]),
        outer(strides[3 * which]),
        inner(strides[3 * which + 1]),
        entries(entries) {}

  __device__ __forceinline__ char* row(unsigned entry) const {
    if (!entries.nested) return base + entry * inner;
    return base + entry / entries.inner * outer + entry % entries.inner * inner;
  }

  // Unit number `index` of all rows together, if each has `in_row` units.
  template <class Unit>
  __device__ __forceinline__ Unit* unit(unsigned index, unsigned in_row) const {
    return reinterpret_cast<Unit*>(row(index / in_row)) + index % in_row;
  }

 private:
  char* base;
  long outer, inner;
  Entries entries;
};
