// The verbs of a collective. In a push protocol a rank writes to its peers and reads only its own
// memory; a pull protocol also reads theirs.
#pragma once
#include "device/call.cuh"
#include "protocols/lamport.cuh"

namespace wb {

struct Everyone {
  WB_VERB bool operator()(int) const { return true; }
};

class Comm : public detail::Call {
 public:
  using Call::Call;

  // The workspace has two halves. Each call gets the one that the call before did not use, which a
  // peer that is one call ahead will not write to.
  template <class T>
  WB_VERB Symmetric<T> buffer() const {
    return half<T>(epoch() % 2);
  }

  // The same half in every call, for a protocol that makes reuse safe by itself.
  template <class T>
  WB_VERB Symmetric<T> workspace() const {
    return half<T>(0);
  }

  // The launch's registered output, from group.empty(), which peers may write to directly.
  template <class T>
  WB_VERB Symmetric<T> registered() const {
    return part_of<T>(group.registered, group.registered.base[self()], 0, group.registered.bytes);
  }

  // ---- Verbs that all threads of a block call together ----

  // Copies `count` elements to `peer`. They may land late, and in any order, until a signal.
  template <class T>
  WB_VERB void put(int peer, Symmetric<T> to, const T* from, long count) const {
    copy<T>(
        u64(from) | to.offset, count,
        [&](auto unit, long i)
            WB_LAMBDA { return reinterpret_cast<const decltype(unit)*>(from)[i]; },
        [&](auto value, long i)
            WB_LAMBDA { store(peer, to.template as<decltype(value)>() + i, value); });
  }

  // Copies `count` elements out of this rank's workspace.
  template <class T>
  WB_VERB void get(T* to, Symmetric<T> from, long count) const {
    copy<T>(
        u64(to) | from.offset, count,
        [&](auto unit, long i) WB_LAMBDA { return load(from.template as<decltype(unit)>() + i); },
        [&](auto value, long i) WB_LAMBDA { reinterpret_cast<decltype(value)*>(to)[i] = value; });
  }

  // The same out of `peer`'s workspace or registered tensor.
  template <class T>
  WB_VERB void get(int peer, T* to, Symmetric<T> from, long count) const {
    copy<T>(
        u64(to) | from.offset, count,
        [&](auto unit, long i)
            WB_LAMBDA { return load(peer, from.template as<decltype(unit)>() + i); },
        [&](auto value, long i) WB_LAMBDA { reinterpret_cast<decltype(value)*>(to)[i] = value; });
  }

  // Tells the block with the same index on `peer` that all that this block did so far is done.
  // Steps count up within a call, below 2^20; each channel counts by itself.
  WB_VERB void signal(int peer, int step = 0, int channel = 0) const {
    in_world(peer);  // for its assertion
    signal_where(step, channel, [&](int other) WB_LAMBDA { return other == peer; });
  }

  // Returns once `peer` has signalled `step` or a later one. What it did before that signal comes
  // before what this block does next.
  WB_VERB void wait(int peer, int step = 0, int channel = 0, Site site = {}) const {
    if (threadIdx.x == 0) wait_for_flag<Order::acquire>(peer, step, channel, site);
    __syncthreads();  // the acquire comes before the whole block's accesses
  }

  // Signals every peer for which involved(peer) holds, all at once.
  template <class Involved = Everyone>
  WB_VERB void signal_peers(int step = 0, Involved involved = {}) const {
    signal_where(step, 0, [&](int peer) WB_LAMBDA { return peer != rank() && involved(peer); });
  }

  // Signals them and waits for them.
  template <class Involved = Everyone>
  WB_VERB void barrier(int step = 0, Involved involved = {}, Site site = {}) const {
    signal_peers(step, involved);
    wait_for_peers(step, involved, site);
  }

  template <class Involved = Everyone>
  WB_VERB void wait_for_peers(int step = 0, Involved involved = {}, Site site = {}) const {
    for (int peer = threadIdx.x; peer < size(); peer += blockDim.x)
      if (peer != rank() && involved(peer)) wait_for_flag<Order::acquire>(peer, step, 0, site);
    __syncthreads();  // the acquires come before the whole block's accesses
  }

  // Returns once every peer is in this call, and so its earlier launches are done with its
  // registered tensors.
  WB_VERB void wait_for_entries(Site site = {}) const {
    for (int peer = threadIdx.x; peer < size(); peer += blockDim.x) {
      if (peer != rank()) wait_for_handshake(peer, site);
      fence();  // the peer's earlier launches come before our accesses to its tensors
    }
    __syncthreads();  // and before those of the whole block
  }

  // ---- Verbs of one thread ----

  template <Order ORDER = Order::plain, class T>
  WB_VERB void store(int peer, Symmetric<T> to, const T& value) const {
    static_assert(ORDER != Order::acquire, "a store cannot acquire");
    static_assert(ORDER == Order::plain || sizeof(T) >= 4, "an ordered store has 4, 8 or 16 bytes");
    detail::store<ORDER>(to, in_world(peer), value);
  }

  // For 4 or 16 bytes. Quicker than a branch around store, where there are several in a row.
  template <class T>
  WB_VERB void store_if(bool wanted, int peer, Symmetric<T> to, const T& value) const {
    detail::store_if<Order::plain>(wanted, to, in_world(peer), value);
  }

  template <Order ORDER = Order::plain, class T>
  WB_VERB T load(Symmetric<T> from) const {
    static_assert(ORDER != Order::release, "a load cannot release");
    static_assert(ORDER == Order::plain || sizeof(T) >= 4, "an ordered load has 4, 8 or 16 bytes");
    return detail::load<ORDER>(from, self());
  }

  template <Order ORDER = Order::plain, class T>
  WB_VERB T load(int peer, Symmetric<T> from) const {
    static_assert(ORDER != Order::release, "a load cannot release");
    static_assert(ORDER == Order::plain || sizeof(T) >= 4, "an ordered load has 4, 8 or 16 bytes");
    return detail::pull<ORDER>(from, in_world(peer));
  }

  // The flags behind signal and wait. One holds the epoch and the step, so it is never cleared.
  template <Order ORDER>
  WB_VERB void raise(int peer, int step = 0, int channel = 0) const {
    store<ORDER>(peer, flag(rank(), channel), clock() + 1 + step);
  }

  template <Order ORDER>
  WB_VERB void wait_for_flag(int peer, int step = 0, int channel = 0, Site site = {}) const {
    wait_until(
        peer,
        [&]() WB_LAMBDA {
          const u64 raised = load<ORDER>(flag(peer, channel));
          return raised != 0 &&
                 raised - (clock() + 1 + step) < 2 * detail::TICK;  // or in the next call
        },
        site);
  }

  // Sends floats by the Lamport protocol (protocols/lamport.cuh). `to` must be zero, as receive
  // leaves it.
  WB_VERB void send(int peer, Symmetric<Pack> to, const Pack& pack) const {
    store<Order::relaxed>(peer, to, without_zero_words(pack));
  }

  WB_VERB void send_if(bool wanted, int peer, Symmetric<Pack> to, const Pack& pack) const {
    detail::store_if<Order::relaxed>(wanted, to, in_world(peer), without_zero_words(pack));
  }

  // Each rank starts with its neighbour, so that they do not all write to one peer at once.
  WB_VERB void send_to_peers(Symmetric<Pack> to, const Pack& pack) const {
    const Pack wire = without_zero_words(pack);
#pragma unroll(WB_RANKS < 8 ? WB_RANKS : 8)
    for (int i = 1; i < size(); ++i) store<Order::relaxed>(u32(rank() + i) % size(), to, wire);
  }

  // Comes once in a thread, before its first send_to_all.
  WB_VERB void begin_multicast() const {
    fence_aliases();  // earlier calls emptied the places at their ordinary addresses
  }

  // One store that the switch hands to every rank, this one included. Only where the launch's
  // workspace has a multicast address. Its receivers set Expected::multicast.
  WB_VERB void send_to_all(Symmetric<Pack> to, const Pack& pack) const {
    detail::multicast(to, self(), without_zero_words(pack));
  }

  // Waits for the packs that expected(0 .. N - 1) name, and empties their places. The other
  // elements of `packs` stay as they are.
  template <int N, class Where>
  WB_VERB void receive(Pack (&packs)[N], Where expected, Site site = {}) const {
    await(packs, expected, site);
    clear<N>(expected);
  }

  // The halves of receive, for a thread with more urgent work between them.
  template <int N, class Where>
  WB_VERB void await(Pack (&packs)[N], Where expected, Site site = {}) const {
    bool missing[N];
#pragma unroll
    for (int i = 0; i < N; ++i) missing[i] = expected(i).peer >= 0;
    const auto all_arrived = [&]() WB_LAMBDA {
      bool any = false;
#pragma unroll
      for (int i = 0; i < N; ++i)
        if (missing[i]) packs[i] = load<Order::relaxed>(expected(i).at);
      look_for_handshakes();
#pragma unroll
      for (int i = 0; i < N; ++i) any |= missing[i] &= !has_arrived(packs[i]);
      return !any;
    };
    const auto late_peer = [&]() WB_LAMBDA {
      int late = -1;
#pragma unroll
      for (int i = 0; i < N; ++i)
        if (missing[i]) late = expected(i).peer;
      return late;
    };
    poll(all_arrived, late_peer, site);
  }

  template <int N, class Where>
  WB_VERB void clear(Where expected) const {
    bool multicast = false;
#pragma unroll
    for (int i = 0; i < N; ++i) multicast |= expected(i).multicast;
    if (multicast) fence_aliases();  // the sender's store comes before our zeros
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (expected(i).peer >= 0) detail::clear_received(expected(i).at);
  }

  WB_COMM_ALIASES

 private:
  template <class Chosen>
  WB_VERB void signal_where(int step, int channel, Chosen chosen) const {
    __syncthreads();  // the whole block's accesses come before the releases
    for (int peer = threadIdx.x; peer < size(); peer += blockDim.x)
      if (chosen(peer)) raise<Order::release>(peer, step, channel);
  }

  template <class T>
  WB_VERB Symmetric<T> half(u32 which) const {
    return part_of<T>(group.workspace, own_workspace, which * half_bytes, group.buffer_bytes);
  }

  WB_VERB Symmetric<u64> flag(int source, int channel) const {
    return header(detail::FLAGS) + (long(channel) * gridDim.x + blockIdx.x) * size() + source;
  }

  // Moves packs where both ends are aligned, and elements for the rest.
  template <class T, class Read, class Write>
  WB_VERB static void copy(u64 address_bits, long count, Read read, Write write) {
    const bool aligned = address_bits % sizeof(Pack) == 0 && sizeof(Pack) % sizeof(T) == 0;
    const long packs = aligned ? count * sizeof(T) / sizeof(Pack) : 0;
    for (long i = threadIdx.x; i < packs; i += blockDim.x) write(read(Pack{}, i), i);
    for (long i = packs * sizeof(Pack) / sizeof(T) + threadIdx.x; i < count; i += blockDim.x)
      write(read(T{}, i), i);
  }
};

WB_VERB Comm Launch::enter() const { return Comm(*this); }

}  // namespace wb
