// The proxy of one rank: carries out the descriptors in its rings (device/descriptor.cuh).
//
// Pinned words:  [ring]...  [counters]  [our copy of them]  [signals sent: peer][signal]  [failed]
//
// The CPU copies between host buffers itself. Whatever touches device memory goes through the
// thread's stream, signals included, and a signal is queued behind the copies before it.
#include "device/descriptor.cuh"
#include "host/thread.h"

namespace {

using namespace wb;
using namespace wb::detail;

class Proxy {
 public:
  WB_VERB explicit Proxy(host::Thread& thread)
      : thread(thread),
        memory(thread.argument<u64*>(0)),
        rings(thread.argument(1)),
        shift(thread.argument(2)),
        ranks(thread.argument(3)),
        signals(thread.argument(4)),
        counter_count(thread.argument(5)),
        counters(memory + rings * ring_words(1ull << shift)),
        counted(counters + counter_count),
        sent(counted + counter_count),
        failed(sent + ranks * signals) {}

  WB_VERB bool serve() {
    bool busy = false;
    for (u64 ring = 0; ring < rings && !*failed; ++ring)
      busy |= serve_ring(memory + ring * ring_words(1ull << shift));
    return busy;
  }

 private:
  static constexpr int FIRST_PEER_ARGUMENT = 6;  // where each peer keeps our signals

  host::Thread& thread;
  u64* const memory;
  const u64 rings, shift, ranks, signals, counter_count;
  u64 *const counters, *const counted, *const sent, *const failed;
  bool queued = false;

  // One lap at most, so that no ring starves and no staged value is overwritten.
  WB_VERB bool serve_ring(u64* ring) {
    const u64 entries = 1ull << shift, first = ring[RING_TAKEN];
    u64 number = first;
    for (Descriptor found; number < first + entries && take(ring, number, found); ++number)
      carry_out(found, ring + RING_ENTRIES + DESCRIPTOR_WORDS * entries + (number & (entries - 1)));
    if (number == first) return false;
    ring[RING_TAKEN] = number;
    drain();
    thread.store(ring + RING_COMPLETED, number);  // their sources and entries are free
    return true;
  }

  WB_VERB bool take(const u64* ring, u64 number, Descriptor& found) {
    const u64* entry = ring + RING_ENTRIES + DESCRIPTOR_WORDS * (number & ((1ull << shift) - 1));
    const u64 lap = lap_of(number, shift), lap_before = lap - (1ull << FIELD_BITS);
    u64 fields[DESCRIPTOR_WORDS];
    for (int word = 0; word < DESCRIPTOR_WORDS; ++word) {
      const u64 held = thread.load(entry + word);  // after it, the source is as the kernel left it
      if ((held & ~FIELD) == lap_before) return false;
      if ((held & ~FIELD) != lap) {
        *failed = 1;
        thread.fail(Reason::overrun, 1u << shift);
        return false;
      }
      fields[word] = held & FIELD;
    }
    found = Descriptor::from_fields(fields[0], fields[1], fields[2], fields[3]);
    return true;
  }

  WB_VERB void carry_out(const Descriptor& work, u64* staged) {
    if (work.is_value) *staged = work.from;
    void* to = reinterpret_cast<void*>(work.to);
    const void* from = work.is_value ? staged : reinterpret_cast<const void*>(work.from);
    if (work.to_host && work.from_host) {
      drain();  // an earlier copy may write the same bytes
      thread.copy_now(to, from, work.bytes);
    } else if (work.bytes) {
      thread.copy(to, from, work.bytes);
      queued = true;
    }
    if (work.signal >= 0) {
      u64* raised = thread.argument<u64*>(FIRST_PEER_ARGUMENT + work.peer) + work.signal;
      thread.store_after_copies(raised, ++sent[work.peer * signals + work.signal]);
      queued = true;
    }
    if (work.counter >= 0) {
      drain();
      thread.store(counters + work.counter, ++counted[work.counter]);
    }
  }

  WB_VERB void drain() {
    if (queued) thread.finish();
    queued = false;
  }
};

}  // namespace

bool wb::host::step(Thread& thread) { return Proxy(thread).serve(); }
