// A kernel's side of a conversation with the host, through pinned memory
// (workbench/runtime/host.py). A GPU has no atomics on that memory, so each word has one writer at
// a time.
#pragma once
#include "device/failure.cuh"
#include "device/launch.cuh"

namespace wb {

namespace detail {

// Lets the verbs of memory.cuh reach an address in pinned memory or in a window.
template <Order ORDER, class T>
WB_VERB T load_at(const T* from) {
#ifdef WB_EMULATED
  wb_place at = wb_place_of(from, sizeof(T));
  at.alignment = alignof(T);
  T value;
  wb_load(at, int(ORDER), &value);
  return value;
#else
  return load<ORDER>(Symmetric<T>{nullptr, 0, u64(from)}, 0);
#endif
}

template <Order ORDER, class T>
WB_VERB void store_at(T* to, const T& value) {
#ifdef WB_EMULATED
  wb_place at = wb_place_of(to, sizeof(T));
  at.alignment = alignof(T);
  const T held = value;  // read here, where the emulator sees it
  wb_store(at, int(ORDER), &held);
#else
  store_to<ORDER>(u64(to), value);
#endif
}

}  // namespace detail

// Made from a kernel's Launch or Comm. Its verbs belong to one thread.
class Host : protected Launch {
 public:
  WB_VERB explicit Host(const Launch& launch) : Launch(launch) {}

  // Of 4 or 8 bytes; a Pack may be relaxed.
  template <Order ORDER = Order::acquire, class T>
  WB_VERB T load(const T* from) const {
    static_assert(ORDER != Order::release && sizeof(T) >= 4, "not an ordered load");
    return detail::load_at<ORDER>(from);
  }

  template <Order ORDER = Order::release, class T>
  WB_VERB void store(T* to, const T& value) const {
    static_assert(ORDER != Order::acquire && sizeof(T) >= 4, "not an ordered store");
    detail::store_at<ORDER>(to, value);
  }

  // Polls until ready(), which uses load(). False if the world has failed, by this wait or another.
  template <class Ready>
  WB_VERB bool wait_until(Ready ready, Site site = {}) const {
    return poll(ready, detail::Reason::host, site);
  }

 protected:
  template <class Ready>
  WB_VERB bool poll(Ready ready, detail::Reason reason, Site site) const {
    const int awaited = reason == detail::Reason::host ? -1 : -2;  // emulator/abi.h
    u64 since = 0;
#pragma unroll 1
    for (u32 polls = 1; !ready(); ++polls) {
      if (__builtin_expect(!detail::pause(polls, awaited, site), true)) continue;
      if (since == 0) since = nanoseconds();
      if (detail::any_failure(group.failures)) return false;
      if (!detail::has_passed(since, group.timeout)) continue;
      fail(reason, 0, site);
      return false;
    }
    return true;
  }

  WB_VERB void fail(detail::Reason reason, int peer, Site site) const {
    detail::record_failure(group.failures, in_world(rank()), reason, rank(), peer,
                           u32(group.signature), 0, site);
  }
};

}  // namespace wb
