// The nccl transport: the calls of mapped.cuh, made on NCCL's GPU-initiated networking (GIN).
// Only nvcc compiles it (workbench/runtime/cuda/nvcc.py), and it has no twin on the emulator.
#pragma once
#ifdef WB_NCCL
#include <nccl.h>
#include <nccl_device.h>

#include "device/window.cuh"

namespace wb::detail {

// A ring is a GIN context. NCCL's signals add up all sources, so each source gets a range of them.
class Transport {
 public:
  WB_VERB Transport(const PortHandle* port, int ring)
      : port(port),
        comm(*reinterpret_cast<const ncclDevComm*>(port->far)),
        gin(comm, ring, mode_of(port->sharing)),
        world(ncclTeamWorld(comm)),
        rings(port->rings),
        signals(port->signals),
        flags(port->skip_credit_check ? ncclGinOptFlagsMaySkipCreditCheck
                                      : ncclGinOptFlagsDefault) {}

  template <class T>
  WB_VERB bool move(Place<T> to, Place<T> from, long bytes, int peer, Then then, Team team, Site) {
    team.sync();  // all of the team have written the source
    if (team.lane != 0) return true;
    if (to.on_host != from.on_host) issue(to, from, bytes, peer, then, ncclGin_SegmentMixed{});
    else if (to.on_host) issue(to, from, bytes, peer, then, ncclGin_SegmentHostNuma{});
    else issue(to, from, bytes, peer, then, ncclGin_SegmentDevice{});
    return pending = true;
  }

  template <class T>
  WB_VERB bool put_value(Place<T> to, T value, int signal, Site site) {
    gin.putValue(world, to.rank, window(to), to.offset, value, ncclGin_None{}, ncclCoopThread{},
                 ncclGin_None{}, cuda::thread_scope_thread, cuda::thread_scope_device, flags);
    pending = true;
    return signal == Then::NONE || this->signal(to.rank, signal, site);
  }

  WB_VERB bool signal(int peer, int signal, Site) {
    gin.signal(world, peer, raising(signal), ncclCoopThread{}, ncclGin_None{},
               cuda::thread_scope_thread, cuda::thread_scope_device, flags);
    return pending = true;
  }

  WB_VERB bool flush(Team, Site site) {
    if (!pending) return true;
    pending = false;
    const u64 cycles = 2 * port->deadline.timeout;  // no GPU runs much above 2 GHz
    if (gin.flush(ncclCoopThread{}, cuda::memory_order_acquire, ncclGin_None{}, cycles) ==
        ncclSuccess)
      return true;
    port->deadline.fail(Reason::timeout, last_peer, site);
    return false;
  }

  WB_VERB void close(Site site) { flush(Team::thread(), site); }

  // Each context has signals and counters of its own, and ours count over all rings.
  WB_VERB u64 read_signal(int peer, int signal) const {
    u64 total = 0;
    for (int ring = 0; ring < rings; ++ring)
      total += ncclGin(comm, ring).readSignal(peer * signals + signal);
    return total;
  }
  WB_VERB u64 read_counter(int counter) const {
    u64 total = 0;
    for (int ring = 0; ring < rings; ++ring) total += ncclGin(comm, ring).readCounter(counter);
    return total;
  }

 private:
  const PortHandle* const port;
  const ncclDevComm& comm;
  const ncclGin gin;
  const ncclTeam world;
  const int rings, signals;
  const u32 flags;
  bool pending = false;
  int last_peer = 0;

  WB_VERB static ncclGinResourceSharingMode mode_of(PortHandle::Sharing sharing) {
    if (sharing == PortHandle::Sharing::thread) return NCCL_GIN_RESOURCE_SHARING_THREAD;
    return sharing == PortHandle::Sharing::cta ? NCCL_GIN_RESOURCE_SHARING_CTA
                                               : NCCL_GIN_RESOURCE_SHARING_GPU;
  }

  template <class T>
  WB_VERB static ncclWindow_t window(Place<T> place) {
    return reinterpret_cast<ncclWindow_t>(place.base);
  }

  WB_VERB ncclGin_StrongSignalInc raising(int signal) const {
    return {ncclGinSignal_t(world.rank * signals + signal)};
  }

  template <class T, class Segment>
  WB_VERB void issue(Place<T> to, Place<T> from, long bytes, int peer, Then then, Segment segment) {
    const auto put = [&](auto remote, auto local) {
      gin.put(world, peer, window(to), to.offset, window(from), from.offset, bytes, remote, local,
              ncclCoopThread{}, ncclGin_None{}, cuda::thread_scope_thread,
              cuda::thread_scope_device, flags, segment);
    };
    const auto put_and_count = [&](auto remote) {
      if (then.counter == Then::NONE) put(remote, ncclGin_None{});
      else put(remote, ncclGin_WeakCounterInc{ncclGinCounter_t(then.counter)});
    };
    last_peer = peer;
    if (peer != to.rank)
      gin.get(world, peer, window(from), from.offset, window(to), to.offset, bytes,
              ncclCoopThread{}, ncclGin_None{}, flags, segment);
    else if (then.signal == Then::NONE) put_and_count(ncclGin_None{});
    else put_and_count(raising(then.signal));
  }
};

}  // namespace wb::detail
#endif
