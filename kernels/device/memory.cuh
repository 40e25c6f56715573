// Symmetric memory: addresses that mean the same place on every rank, and the accesses to them.
// Every ordered access has system scope, since the other side may be another GPU.
#pragma once
#include "device/assertions.cuh"
#include "device/packed.cuh"

namespace wb {

// One symmetric allocation, as the launch describes it (workbench/runtime/backend/call.py).
struct Window {
  u64 bytes;
  u64 multicast;       // 0 where the hardware has none
  u64 base[WB_WORLD];  // by rank in the world
};

// A pointer into a window. It has no `*`: verbs take it together with the rank that is meant.
template <class T>
struct Symmetric {
  const Window* window;
  long offset;
  u64 here;          // its address on this rank
  long first, last;  // the bytes that it may reach; only assertions look

  WB_VERB Symmetric operator+(long count) const {
    return {window, offset + count * long(sizeof(T)), here + count * sizeof(T), first, last};
  }
  template <class U>
  WB_VERB Symmetric<U> as() const {
    return {window, offset, here, first, last};
  }
};

// As in C++. A plain access may not race with anything; the others may race with each other.
enum class Order { plain, relaxed, acquire, release };

namespace detail {

template <class T>
WB_VERB T* pointer(u64 address) {
  return static_cast<T*>(__cvta_global_to_generic(address));
}

enum class Access { read, write, update };

// One comparison, with a limit that is the same for all accesses to a buffer.
template <Access ACCESS, class T>
WB_VERB void assert_inside(Symmetric<T> at, int owner) {
#ifdef WB_ASSERTIONS
  const long start = at.offset - at.first, rest = sizeof(T) - 1, bytes = at.last - at.first;
#define WB_INSIDE(verb)                                                                  \
  WB_ASSERT(u64(start) < u64(max(bytes - rest, 0l)),                                     \
            verb                                                                         \
            " bytes %ld to %ld of a buffer on rank %ld, which is out of bounds: it has " \
            "%ld bytes",                                                                 \
            start, start + rest, owner, bytes)
  if constexpr (ACCESS == Access::read) WB_INSIDE("reads");
  else if constexpr (ACCESS == Access::write) WB_INSIDE("writes");
  else WB_INSIDE("updates");
#undef WB_INSIDE
#endif
}

template <Order ORDER, class T>
WB_VERB T load_from(u64 from) {
  if constexpr (ORDER == Order::plain && sizeof(T) == 16 && alignof(T) == 16) {
    Pack pack;  // spelled out, or the compiler may split it
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pack.word[0]), "=r"(pack.word[1]), "=r"(pack.word[2]), "=r"(pack.word[3])
                 : "l"(from)
                 : "memory");
    return bit_cast<T>(pack);
  } else if constexpr (ORDER == Order::plain) {
    return *pointer<T>(from);
  } else if constexpr (sizeof(T) == 16) {
    static_assert(ORDER == Order::relaxed, "a pack is four words, and cannot be a flag");
    Pack pack;
    asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pack.word[0]), "=r"(pack.word[1]), "=r"(pack.word[2]), "=r"(pack.word[3])
                 : "l"(from)
                 : "memory");
    return bit_cast<T>(pack);
  } else if constexpr (sizeof(T) == 8) {
    u64 bits;
    if constexpr (ORDER == Order::acquire)
      asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(bits) : "l"(from) : "memory");
    else asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(bits) : "l"(from) : "memory");
    return bit_cast<T>(bits);
  } else {
    u32 bits;
    if constexpr (ORDER == Order::acquire)
      asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(bits) : "l"(from) : "memory");
    else asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(bits) : "l"(from) : "memory");
    return bit_cast<T>(bits);
  }
}

// From this rank's own part, so it need not look up `owner`.
template <Order ORDER, class T>
WB_VERB T load(Symmetric<T> at, int owner) {
  assert_inside<Access::read>(at, owner);
  return load_from<ORDER, T>(at.here);
}

template <Order ORDER, class T>
WB_VERB T pull(Symmetric<T> at, int owner) {
  assert_inside<Access::read>(at, owner);
  return load_from<ORDER, T>(at.window->base[owner] + at.offset);
}

WB_VERB void store_pack(u64 to, const Pack& pack) {
  asm volatile("st.global.v4.u32 [%4], {%0, %1, %2, %3};" ::"r"(pack.word[0]), "r"(pack.word[1]),
               "r"(pack.word[2]), "r"(pack.word[3]), "l"(to)
               : "memory");
}

template <Order ORDER, class T>
WB_VERB void store_to(u64 to, const T& value) {
  if constexpr (ORDER == Order::plain && sizeof(T) == 16 && alignof(T) == 16) {
    store_pack(to, bit_cast<Pack>(value));
  } else if constexpr (ORDER == Order::plain) {
    *pointer<T>(to) = value;
  } else if constexpr (sizeof(T) == 16) {
    static_assert(ORDER == Order::relaxed, "a pack is four words, and cannot be a flag");
    const Pack pack = bit_cast<Pack>(value);
    asm volatile("st.relaxed.sys.global.v4.u32 [%4], {%0, %1, %2, %3};" ::"r"(pack.word[0]),
                 "r"(pack.word[1]), "r"(pack.word[2]), "r"(pack.word[3]), "l"(to)
                 : "memory");
  } else if constexpr (sizeof(T) == 8) {
    const u64 bits = bit_cast<u64>(value);
    if constexpr (ORDER == Order::release)
      asm volatile("st.release.sys.global.u64 [%1], %0;" ::"l"(bits), "l"(to) : "memory");
    else asm volatile("st.relaxed.sys.global.u64 [%1], %0;" ::"l"(bits), "l"(to) : "memory");
  } else {
    const u32 bits = bit_cast<u32>(value);
    if constexpr (ORDER == Order::release)
      asm volatile("st.release.sys.global.u32 [%1], %0;" ::"r"(bits), "l"(to) : "memory");
    else asm volatile("st.relaxed.sys.global.u32 [%1], %0;" ::"r"(bits), "l"(to) : "memory");
  }
}

template <Order ORDER, class T>
WB_VERB void store(Symmetric<T> at, int owner, const T& value) {
  assert_inside<Access::write>(at, owner);
  store_to<ORDER>(at.window->base[owner] + at.offset, value);
}

// Without a branch, so that the addresses of several are worked out side by side.
template <Order ORDER, class T>
WB_VERB void store_if(bool wanted, Symmetric<T> at, int owner, const T& value) {
  static_assert(ORDER == Order::plain ? sizeof(T) == 4 || sizeof(T) == 16
                                      : ORDER == Order::relaxed && sizeof(T) >= 8);
  if (wanted) assert_inside<Access::write>(at, owner);
  const u64 to = at.window->base[owner] + at.offset;
  if constexpr (sizeof(T) == 4) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u32 [%1], %0; }" ::"r"(
                     bit_cast<u32>(value)),
                 "l"(to), "r"(u32(wanted))
                 : "memory");
  } else if constexpr (sizeof(T) == 8) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.relaxed.sys.global.u64 [%1], %0; }" ::"l"(
            bit_cast<u64>(value)),
        "l"(to), "r"(u32(wanted))
        : "memory");
  } else {
    const Pack pack = bit_cast<Pack>(value);
#define WB_STORE_IF(order)                                                                        \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st" order                                \
               ".global.v4.u32 [%4], {%0, %1, %2, %3}; }" ::"r"(pack.word[0]),                    \
               "r"(pack.word[1]), "r"(pack.word[2]), "r"(pack.word[3]), "l"(to), "r"(u32(wanted)) \
               : "memory")
    if constexpr (ORDER == Order::plain) WB_STORE_IF("");
    else WB_STORE_IF(".relaxed.sys");
#undef WB_STORE_IF
  }
}

// Zeroes a pack that this thread has just seen arrive. Coherence puts this after the sender's
// store.
WB_VERB void clear_received(Symmetric<Pack> at) { store_pack(at.here, Pack{}); }

WB_VERB void multicast(Symmetric<Pack> at, int owner, const Pack& pack) {
  WB_ASSERT(at.window->multicast, "multicasts in a world without multicast");
  assert_inside<Access::write>(at, owner);
#if __CUDA_ARCH__ >= 900
  asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%4], {%0, %1, %2, %3};" ::"r"(pack.word[0]),
               "r"(pack.word[1]), "r"(pack.word[2]), "r"(pack.word[3]),
               "l"(at.window->multicast + at.offset)
               : "memory");
#endif
}

// Both are relaxed atomics.
WB_VERB void add(Symmetric<u64> at, int owner, u64 amount) {
  assert_inside<Access::update>(at, owner);
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(at.here), "l"(amount) : "memory");
}
WB_VERB u64 exchange(Symmetric<u64> at, int owner, u64 value) {
  assert_inside<Access::update>(at, owner);
  return atomicExch(pointer<u64>(at.here), value);
}

}  // namespace detail

// Orders this thread's earlier accesses, and those that a barrier put before them, ahead of its
// later ones, as every rank sees them.
WB_VERB void fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// Orders this thread's accesses at a window's multicast address against those at its ordinary one.
// PTX takes the two for different proxies, between which no other fence orders anything.
WB_VERB void fence_aliases() { asm volatile("fence.proxy.alias;" ::: "memory"); }

// Does nothing, and stays for the kernels that call it. A store that carries what the thread has
// just loaded cannot leave before that load is done, and a check sees this by itself.
WB_VERB void stores_depend_on_loads() {}

}  // namespace wb
