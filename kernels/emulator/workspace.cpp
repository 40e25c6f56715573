// Symmetric memory. A store to a peer stays in flight until the scheduler lands it, in any order
// and word by word, or until a fence, a release or the end of its launch forces it.
#include <algorithm>
#include <atomic>
#include <cstring>

#include "emulator/machine.h"

namespace emulator {
namespace {

constexpr size_t MAX_FLIGHTS = 4096;

// Numbers each run of 16 bytes. It leaves addresses out, so that a seed repeats. Runs that share a
// number only cause early landings and needless wake-ups.
uint32_t place_number(int owner, long offset) {
  return ((uint64_t(offset) / 16 << 6 | (owner & 63)) * 0x9e3779b97f4a7c15 >> 40) % Machine::PLACES;
}

void wake(Thread& thread) {
  thread.asleep = false;
  make_ready(thread);
}

void write_memory(uint64_t address, const char* data, uint32_t bytes, uint32_t place) {
  // Another process may be polling: keep words whole, and stores in the order that they land.
  std::atomic_thread_fence(std::memory_order_release);
  if (bytes == 8 && address % 8 == 0) {
    uint64_t word;
    std::memcpy(&word, data, 8);
    *reinterpret_cast<volatile uint64_t*>(address) = word;
  } else {
    std::memcpy(reinterpret_cast<void*>(address), data, bytes);
  }
  *machine->job.progress += 1;
  const auto found = machine->sleepers.find(place);
  if (found == machine->sleepers.end()) return;
  for (auto [thread, nap] : found->second)
    if (thread->asleep && thread->naps == nap) wake(*thread);
  machine->sleepers.erase(found);
}

void note_arrival(const Thread& sender, uint64_t address, uint32_t hops) {
  Machine::Arrival& arrival = machine->arrivals[address];
  if (arrival.call != sender.launch->call) arrival = {sender.launch->call, 0, {}};
  arrival.hops.push_back(hops);
}

void land_part(const Flight& flight, uint32_t skip, uint32_t bytes) {
  write_memory(flight.address + skip, flight.data + skip, bytes, flight.place);
  if (flight.hops && skip == 0) note_arrival(*flight.thread, flight.address, flight.hops);
  log(*flight.thread, access_event(Kind::land, Order::plain, Space::symmetric, flight.owner,
                                   flight.address + skip, bytes, flight.id));
}

void land(size_t index) {
  auto& flights = machine->flights;
  land_part(flights[index], 0, flights[index].bytes);
  machine->flight_at[flights.back().place] = index;
  machine->flight_at[flights[index].place] = -1;
  flights[index] = flights.back();
  flights.pop_back();
}

template <class Predicate>
void land_where(Predicate must_land) {
  for (size_t i = machine->flights.size(); i-- > 0;)
    if (must_land(machine->flights[i])) land(i);
}

// Lands the thread's own stores, and those that a barrier has put before it.
void land_ordered_before(const Thread& thread) {
  land_where([&](const Flight& flight) {
    const Thread& from = *flight.thread;
    return &from == &thread ||
           (from.warp == thread.warp && flight.step < thread.warp->last_passed) ||
           (from.block == thread.block && flight.step < thread.block->barrier.last_passed) ||
           (from.block->cluster == thread.block->cluster &&
            flight.step < thread.block->cluster->last_passed);
  });
}

uint64_t checked_address(const Thread& thread, const wb_place& place, const char* verb) {
  require_predecessor(thread);
  const long offset = place.offset - place.first;
  const auto describe = [&] {
    return std::string(verb) + " bytes " + std::to_string(offset) + " to " +
           std::to_string(offset + place.bytes - 1) + " of a buffer on rank " +
           std::to_string(place.owner);
  };
  if (offset < 0 || place.offset + long(place.bytes) > place.last)
    fault(describe() + ", which is out of bounds: it has " +
          std::to_string(place.last - place.first) + " bytes");
  if (place.offset % place.alignment) fault(describe() + ", which is misaligned");
  return place.base + place.offset;
}

void count_traffic(Thread& thread, const wb_place& place) {
  Traffic& traffic = machine->traffic[thread.launch->rank * MAX_RANKS + place.owner];
  traffic.bytes += place.bytes;
  traffic.hops = std::max<uint64_t>(traffic.hops, thread.hops + 1);
  // The lanes' n-th stores to a peer make one message.
  for (auto* counts : {&thread.messages, &thread.warp->messages})
    if (counts->size() <= size_t(place.owner)) counts->resize(place.owner + 1);
  if (++thread.messages[place.owner] > thread.warp->messages[place.owner]) {
    ++thread.warp->messages[place.owner];
    ++traffic.messages;
  }
}

}  // namespace

void store(Thread& thread, const wb_place& place, Order order, const void* value) {
  const uint64_t start = checked_address(thread, place, "writes");
  thread.polled.clear();
  perhaps_give_way();
  if (order == Order::release) land_ordered_before(thread);
  const bool to_peer = place.owner != COMMON && uint32_t(place.owner) != thread.launch->rank;
  const bool remote = to_peer || place.owner == COMMON || thread.launch->is_host();
  if (to_peer) count_traffic(thread, place);
  for (uint32_t done = 0, bytes; done < place.bytes; done += bytes) {
    const uint64_t address = start + done, id = remote ? ++machine->flights_begun : 0;
    const uint32_t number = place_number(place.owner, place.offset + done);
    const char* data = static_cast<const char*>(value) + done;
    bytes = std::min<uint32_t>(place.bytes - done, 16 - address % 16);
    // Stores to one address keep their order.
    if (machine->flight_at[number] >= 0) land(machine->flight_at[number]);
    log(thread,
        access_event(Kind::write, order, Space::symmetric, place.owner, address, bytes, id));
    if (!remote) {
      write_memory(address, data, bytes, number);
      continue;
    }
    while (machine->flights.size() >= MAX_FLIGHTS) land_one();
    const uint32_t hops = order == Order::plain ? 0 : thread.hops + to_peer;
    machine->flight_at[number] = machine->flights.size();
    machine->flights.push_back(
        {&thread, address, machine->step, id, number, uint32_t(place.owner), bytes, hops, {}});
    std::memcpy(machine->flights.back().data, data, bytes);
  }
}

void count_read(const Thread& thread, int owner, uint64_t bytes) {
  if (owner != COMMON && uint32_t(owner) != thread.launch->rank)
    machine->traffic[owner * MAX_RANKS + thread.launch->rank].bytes += bytes;
}

void land_one() {
  const size_t index = machine->below(machine->flights.size());
  Flight& flight = machine->flights[index];
  // A 16-byte store is four stores: let its end arrive first now and then.
  if (flight.bytes != 16 || machine->below(4)) return land(index);
  flight.bytes = machine->below(2) ? 4 : 12;
  land_part(flight, flight.bytes, 16 - flight.bytes);
}

void land_all_of(const Launch& launch) {
  land_where([&](const Flight& flight) { return flight.thread->launch == &launch; });
}

void sleep_on_polled(Thread& thread) {
  ++thread.naps;
  for (uint32_t number : thread.polled) machine->sleepers[number].push_back({&thread, thread.naps});
  thread.polled.clear();
  thread.asleep = true;
  Fiber::suspend();
}

bool wake_sleepers() {
  bool any = false;
  machine->sleepers.clear();
  for (Rank& rank : machine->ranks) {
    if (rank.queue.empty()) continue;
    for (Thread& thread : rank.queue.front()->all_threads) {
      any |= thread.asleep;
      if (thread.asleep) wake(thread);
    }
  }
  return any;
}

}  // namespace emulator

using namespace emulator;

WB_EXPORT void wb_require_peer(int peer, int size) {
  if (peer >= 0 && peer < size) return;
  called_from(WB_CALLER);
  fault("names rank " + std::to_string(peer) + " in a group of " + std::to_string(size));
}

WB_EXPORT void wb_load(wb_place place, int order, void* value) {
  Thread& thread = called_from(WB_CALLER);
  const uint64_t address = checked_address(thread, place, "reads");
  // A poll never gives way, or the store that it waits for could slip in before it sleeps.
  if (Order(order) == Order::plain && thread.polled.empty()) perhaps_give_way();
  // A launch sees its own stores.
  if (const int32_t flight = machine->flight_at[place_number(place.owner, place.offset)];
      flight >= 0 && machine->flights[flight].thread->launch == thread.launch &&
      machine->flights[flight].address / 16 == address / 16)
    land(flight);
  if (place.bytes == 8 && address % 8 == 0) {
    const uint64_t word = *reinterpret_cast<volatile uint64_t*>(address);
    std::memcpy(value, &word, 8);
  } else {
    std::memcpy(value, reinterpret_cast<void*>(address), place.bytes);
  }
  std::atomic_thread_fence(std::memory_order_acquire);
  log(thread,
      access_event(Kind::read, Order(order), Space::symmetric, place.owner, address, place.bytes));
  count_read(thread, place.owner, place.bytes);
  if (Order(order) == Order::plain) return;
  thread.polled.push_back(place_number(place.owner, place.offset));
  const auto arrival = machine->arrivals.find(address);
  if (arrival == machine->arrivals.end() || arrival->second.call != thread.launch->call) return;
  // A flag may have been raised again since; this poll needed only the next of its stores.
  auto& [call, read, hops] = arrival->second;
  read = std::min<size_t>(read + 1, hops.size());
  thread.hops = std::max(thread.hops, hops[read - 1]);
}

WB_EXPORT void wb_store(wb_place place, int order, const void* value) {
  store(called_from(WB_CALLER), place, Order(order), value);
}

WB_EXPORT void wb_clear_received(wb_place place) {
  Thread& thread = called_from(WB_CALLER);
  const uint64_t address = checked_address(thread, place, "writes");
  thread.polled.clear();
  perhaps_give_way();
  log(thread, access_event(Kind::consume, Order::plain, Space::symmetric, place.owner, address,
                           place.bytes));
  std::memset(reinterpret_cast<void*>(address), 0, place.bytes);
  machine->arrivals.erase(address);
}

WB_EXPORT unsigned long long wb_update(wb_place place, bool add, unsigned long long operand) {
  Thread& thread = called_from(WB_CALLER);
  const uint64_t address = checked_address(thread, place, "updates");
  perhaps_give_way();
  log(thread,
      access_event(Kind::update, Order::relaxed, Space::symmetric, place.owner, address, 8));
  if (uint32_t(place.owner) != thread.launch->rank) {
    count_traffic(thread, place);
    note_arrival(thread, address, thread.hops + 1);
  }
  const uint64_t old = *reinterpret_cast<uint64_t*>(address), value = add ? old + operand : operand;
  write_memory(address, reinterpret_cast<const char*>(&value), 8,
               place_number(place.owner, place.offset));
  return old;
}

WB_EXPORT void wb_fence(bool system_scope) {
  Thread& thread = called_from(WB_CALLER);
  // A narrower fence lands stores too, as another block's system fence may build on it. The race
  // tracker knows the difference.
  land_ordered_before(thread);
  log(thread, sync_event(Kind::fence, system_scope ? Scope::system : Scope::gpu));
}

WB_EXPORT bool wb_pause(int peer, const char* file, int line) {
  Thread& thread = called_from(WB_CALLER);
  if (machine->expired) return true;
  thread.peer = peer;
  thread.file = file;
  thread.line = line;
  if (thread.polled.empty()) {  // it waits for something other than symmetric memory
    give_way();
    return false;
  }
  sleep_on_polled(thread);
  return false;
}
