// The two transports for ranks that can map each other's memory, behind the calls that port.cuh
// makes. One thread makes each call, except that the whole team makes move().
#pragma once
#include "device/direct.cuh"
#include "device/ring.cuh"

namespace wb::detail {

template <class T>
WB_VERB u64 bits_of(T value) {
  if constexpr (sizeof(T) == 8) return bit_cast<u64>(value);
  else return bit_cast<typename Unsigned<sizeof(T)>::type>(value);
}

class Transport {
 public:
  WB_VERB Transport(const PortHandle* port, int ring)
      : port(port),
        direct(port->uses(PortHandle::Transport::direct)),
        raised_here(port->state),
        signals(port->signals),
        ring(port, ring) {}

  // A put, or a get if `to` is here and `peer` is the source.
  template <class T>
  WB_VERB bool move(Place<T> to, Place<T> from, long bytes, int peer, Then then, Team team,
                    Site site) {
    team.sync();  // all of the team have written the source
    if (!direct) {
      const Descriptor work = {to.address(), from.address(), u64(bytes),  false,       to.on_host,
                               from.on_host, peer,           then.signal, then.counter};
      return team.lane != 0 || ring.post(work, port->deadline, site);
    }
    has_read_far |= from.on_host | (to.rank != peer);
    move_bytes(to.address(), from.address(), bytes, team);
    if (then.signal == Then::NONE && then.counter == Then::NONE) return true;
    team.sync();  // all of the team have moved their share
    if (team.lane == 0) announce(peer, then);
    return true;
  }

  template <class T>
  WB_VERB bool put_value(Place<T> to, T value, int signal, Site site) {
    if (!direct) {
      const u64 bits = bits_of(value);
      return ring.post({to.address(), bits, sizeof(T), true, to.on_host, true, to.rank, signal, -1},
                       port->deadline, site);
    }
    store_at<Order::plain>(reinterpret_cast<T*>(to.address()), value);
    if (signal != Then::NONE) announce(to.rank, then_signal(signal));
    return true;
  }

  WB_VERB bool signal(int peer, int signal, Site site) {
    if (!direct)
      return ring.post({0, 0, 0, false, false, false, peer, signal, -1}, port->deadline, site);
    announce(peer, then_signal(signal));
    return true;
  }

  // Every thread of the team calls it, between two of the team's barriers.
  WB_VERB bool flush(Team team, Site site) {
    if (!direct) return ring.flush(port->deadline, site);
    // The source is free already. As a card waits for its acknowledgement, wait for the stores.
    if (team.lane == 0) wait_for_stores(has_read_far);
    has_read_far = false;
    return true;
  }

  // A kernel's end completes its direct stores by itself.
  WB_VERB void close(Site site) {
    if (!direct) ring.flush(port->deadline, site);
  }

  // Both acquire: what was announced comes before what this thread does next.
  WB_VERB u64 read_signal(int peer, int signal) const {
    return load_at<Order::acquire>(raised_here + peer * signals + signal);
  }
  WB_VERB u64 read_counter(int counter) const {
    return load_at<Order::acquire>(counter_word(counter));
  }

 private:
  const PortHandle* const port;
  const bool direct;
  const u64* const raised_here;
  const int signals;
  Ring ring;
  bool has_read_far = false;  // from the host or a peer, since the last flush

  WB_VERB u64* counter_word(int counter) const {
    u64* const behind_rings =
        reinterpret_cast<u64*>(port->far) + port->rings * ring_words(1ull << port->ring_shift);
    return (direct ? port->state + 2 * port->ranks * port->signals : behind_rings) + counter;
  }

  WB_VERB void announce(int peer, Then then) const {
    u64* const raised = port->raised[peer] + then.signal;
    fence();  // every earlier put lands before the signal, and is read before the counter
    if (then.signal != Then::NONE) increment(raised);
    if (then.counter != Then::NONE) increment(counter_word(then.counter));
  }
};

}  // namespace wb::detail
