// One call of a collective: its epoch, its handshake, and waits that end.
//
// Header on each rank:
//   [epoch][calls begun][a peer failed][we failed][handshakes: epoch % 2][source][flags]
//
// A rank sends every peer a handshake with the epoch and the call's signature, and it does not
// leave before it has every peer's. So a peer is at most one call ahead, and a handshake for call
// n + 1 proves that its sender is done with call n: two buffers are enough for anything.
#pragma once
#include "device/failure.cuh"
#include "device/launch.cuh"

namespace wb {

constexpr int FLAG_COUNT = 32768;

namespace detail {

// In words of 8 bytes; what different threads poll is on different cache lines.
constexpr int EPOCH = 0, BEGUN = 16, PEER_FAILED = 32, WE_FAILED = 33, HANDSHAKES = 48;
constexpr int FLAGS = HANDSHAKES + 2 * 64;

class Call : public Launch {
 public:
  WB_VERB explicit Call(const Launch& launch) : Launch(launch) {
    ticks = load<Order::relaxed>(header(EPOCH), self());
  }

  // Every thread calls this once, before its first wait.
  WB_VERB void handshake() {
    if (thread_in_first_block >= size()) return;
    const auto shake_with = [&](int peer) WB_LAMBDA {
      if (peer != rank())
        store<Order::relaxed>(handshake_from(rank()), in_world(peer), own_handshake());
    };
    shake_with(thread_in_first_block);
    if (thread_in_first_block == 0) begun = exchange(header(BEGUN), self(), clock() + TICK);
#pragma unroll 1
    for (int peer = thread_in_first_block + blockDim.x; is_narrow() && peer < size();
         peer += blockDim.x)
      shake_with(peer);
  }

  // How many calls the group has finished, modulo 2^32.
  WB_VERB u32 epoch() const { return u32(ticks / TICK); }

  // Polls until ready() is true or the world has failed. `peer` is who gets the blame.
  template <class Ready>
  WB_VERB void wait_until(int peer, Ready ready, Site site = {}) const {
    poll(ready, [&]() WB_LAMBDA { return peer; }, site);
  }

  // Returns once `peer` has entered this call, and so has finished all that it launched before.
  // A fence after it orders those launches ahead of what this thread does next.
  WB_VERB void wait_for_handshake(int peer, Site site = {}) const {
    u64 heard;
    wait_until(
        peer,
        [&]() WB_LAMBDA {
          heard = load<Order::relaxed>(handshake_from(peer), self());
          return u32(heard) == u32(own_handshake());
        },
        site);
    if (u32(heard) == u32(own_handshake()) && heard != own_handshake())
      fail(*this, Reason::mismatch, peer, heard >> 32, site);
  }

  // Fails the call, for a disagreement with `peer` that the signature cannot show.
  WB_VERB void disagree_with(int peer, Site site = {}) const {
    fail(*this, Reason::mismatch, peer, 0, site);
  }

  // Every thread calls this once, last.
  WB_VERB void leave(Site site = {}) const {
    __syncthreads();  // all of the block have read the epoch before it can move on
    if (share_of_tick) add(header(EPOCH), self(), share_of_tick);
    const bool has_heard = seen == own_handshake() || thread_in_first_block == rank();
    const bool is_alone = thread_in_first_block != 0 || begun == clock();
    if (thread_in_first_block >= size() || (has_heard && is_alone && !is_narrow())) return;
#pragma unroll 1
    for (int peer = thread_in_first_block; peer < size(); peer += blockDim.x)
      if (peer != rank()) wait_for_handshake(peer, site);
    // Another launch of this group had begun the same epoch, and not yet left it.
    if (!is_alone) fail(*this, Reason::overlap, rank(), 0, site);
  }

 protected:
  // The epoch, still in the top bits.
  WB_VERB u64 clock() const { return ticks & ~(TICK - 1); }

  // Rides along with a poll for data, which saves leave() a trip to memory of its own.
  WB_VERB void look_for_handshakes() const {
    if (thread_in_first_block < size())
      seen = load<Order::relaxed>(handshake_from(thread_in_first_block), self());
  }

  template <class Ready, class Late>
  WB_VERB void poll(Ready ready, Late late_peer, Site site) const {
    u64 since = 0;
#pragma unroll 1
    for (u32 polls = 1; !ready(); ++polls) {
      if (__builtin_expect(!is_time_to_check_deadline(polls), true)) continue;
      if (since == 0) since = nanoseconds();
      if (must_give_up(*this, late_peer(), since, site)) return;
    }
  }

  // `here` is the window's address on this rank.
  template <class T>
  WB_VERB static Symmetric<T> part_of(const Window& window, u64 here, long first, long bytes) {
    return {&window, first, here + first, first, first + bytes};
  }
  WB_VERB Symmetric<u64> header(int word) const {
    return part_of<u64>(group.header, own_header, 0, group.header.bytes) + word;
  }

 private:
  u64 ticks;  // as loaded: a thread stalls at its first use of them
  u64 begun = 0;
  mutable u64 seen = 0;

  // Whether a thread has several peers to shake hands with.
  WB_VERB bool is_narrow() const { return __builtin_expect(blockDim.x < size(), false); }

  // Odd, so that a fresh header holds no handshake.
  WB_VERB u64 own_handshake() const { return group.signature << 32 | (epoch() * 2 + 1); }
  WB_VERB Symmetric<u64> handshake_from(int peer) const {
    return header(HANDSHAKES + epoch() % 2 * 64 + peer);
  }

  // These two take the call by value, which keeps the caller's copy in registers.
  WB_COLD static void fail(Call call, Reason reason, int peer, u32 theirs, Site site) {
    if (exchange(call.header(WE_FAILED), call.self(), 1) != 0) return;
    record_failure(call.group.failures, call.self(), reason, call.rank(), peer,
                   u32(call.group.signature), theirs, site);
#pragma unroll 1
    for (int other = 0; other < call.size(); ++other)
      if (other != call.rank())
        store<Order::relaxed>(call.header(PEER_FAILED), call.in_world(other), 1ull);
  }

  WB_COLD static bool must_give_up(Call call, int peer, u64 since, Site site) {
    if (load<Order::relaxed>(call.header(WE_FAILED), call.self())) return true;
    // The awaited peer may itself be stuck: blame one that is in another call, or never came.
    Reason reason = Reason::timeout;
    u32 theirs = 0;
#pragma unroll 1
    for (int other = call.size() - 1; other >= 0 && reason != Reason::mismatch; --other) {
      if (other == call.rank()) continue;
      const u64 heard = load<Order::relaxed>(call.handshake_from(other), call.self());
      const bool is_ahead =
          heard != 0 && int(u32(heard) - u32(call.own_handshake())) > 0;  // it gave up first
      if (heard == call.own_handshake() || is_ahead) continue;
      peer = other;
      theirs = heard >> 32;
      if (u32(heard) == u32(call.own_handshake())) reason = Reason::mismatch;
    }
    const bool expired = has_passed(since, call.group.timeout);
    if (reason == Reason::mismatch || expired ||
        load<Order::relaxed>(call.header(PEER_FAILED), call.self())) {
      if (reason == Reason::timeout && !expired) reason = Reason::peer_failed;
      fail(call, reason, peer, theirs, site);
      return true;
    }
    // Another group's failure ends this wait too. Host memory is far, so look late.
    return has_passed(since, 1000000) && any_failure(call.group.failures);
  }
};

}  // namespace detail
}  // namespace wb
