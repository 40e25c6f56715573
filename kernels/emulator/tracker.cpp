// Finds races in the event logs of a world's runs, by happens-before as PTX defines it.
//
// Barriers order their threads. An ordered store carries what its thread knew at its last fence (a
// release is a fence and a store), and an ordered load learns that at its thread's next fence (an
// acquire is a load and a fence). The edges of a launch are fences, and order its own rank only.
#include <unistd.h>

#include <array>
#include <map>
#include <set>
#include <tuple>
#include <unordered_map>

#include "emulator/clock.h"
#include "emulator/job.h"
#include "emulator/json.h"

namespace emulator {
namespace {

constexpr uint32_t RANK_IDS = MAX_STREAMS;  // a stream's entry counts its finished launches
constexpr size_t MAX_RACES = 8;

struct Carried {
  Clock to_own_rank, to_peers;
  uint32_t rank;
};

struct TrackedThread {
  Clock known, fenced_gpu, fenced_system;
  std::vector<Clock> seen_own_rank, seen_peers;  // read, and not yet acquired
};

struct TrackedLaunch {
  wb_launch shape;
  uint32_t first_id = 0, ordinal = 0;
  Clock before;
  std::vector<TrackedThread> threads;

  // Ids of the thread, its warp, its block and its cluster: each has its first thread's number.
  std::array<uint32_t, 4> ids(uint32_t thread) const {
    const uint32_t block = thread / shape.threads * shape.threads,
                   span = shape.threads * shape.cluster;
    return {first_id + 4 * thread, first_id + 4 * (block + (thread - block) / 32 * 32) + 1,
            first_id + 4 * block + 2, first_id + 4 * (thread / span * span) + 3};
  }
};

struct Access {
  uint32_t launch, thread, code;
  uint16_t bytes;  // a mask
  Kind kind;
  Order order;
  uint64_t time, step;
};

// The history of 16 bytes.
struct Cell {
  std::vector<Access> accesses[2][2];  // by [writes][is ordered]
  bool symmetric = false;              // a registered tensor is reached both ways
  struct Value {
    uint16_t bytes;
    uint64_t written;  // the time of the write
    Carried carried;
  };
  std::vector<Value> values;  // what an ordered load of these bytes would learn
};

template <class Item>
void forget(std::vector<Item>& items, uint16_t bytes) {
  for (Item& item : items) item.bytes &= ~bytes;
  items.erase(
      std::remove_if(items.begin(), items.end(), [](const Item& item) { return !item.bytes; }),
      items.end());
}

class Tracker {
 public:
  void feed(const wb_job& job) {
    const uint32_t first_launch = launches.size();
    for (uint64_t i = 0; i < job.launch_count; ++i)
      launches.push_back({job.launches[i], 0, 0, {}, {}});
    std::vector<Event> events(4096);
    for (off_t position = 0;;) {
      const ssize_t got =
          pread(job.event_file, events.data(), events.size() * sizeof(Event), position);
      if (got < ssize_t(sizeof(Event))) break;
      for (size_t i = 0; i < got / sizeof(Event); ++i, position += sizeof(Event)) {
        events[i].launch += first_launch;
        ++now;
        apply(events[i]);
      }
    }
    // The host has waited for each rank, and may hand its tensors' memory to any other.
    for (auto cell = cells.begin(); cell != cells.end();)
      cell = cell->second.symmetric ? std::next(cell) : cells.erase(cell);
    in_flight.clear();
  }

  const char* report() {
    std::string spans;
    for (const auto& [key, span] : activity) {
      const auto& [launch, code, kind, owner] = key;
      append(spans, object({{"launch", number(launch)},
                            {"code", number(code)},
                            {"writes", number(kind != Kind::read)},
                            {"owner", std::to_string(int32_t(owner))},
                            {"address", number(span.address)},
                            {"first", number(span.first)},
                            {"last", number(span.last)}}));
    }
    text = object({{"races", "[" + races + "]"}, {"activity", "[" + spans + "]"}});
    return text.c_str();
  }

 private:
  struct Span {
    uint64_t address, first, last;
  };

  uint64_t now = 0;
  uint32_t next_id = RANK_IDS;
  std::vector<TrackedLaunch> launches;
  std::map<uint32_t, uint32_t> launch_by_first_id;
  Clock finished[RANK_IDS];
  uint32_t started[RANK_IDS] = {};
  std::unordered_map<uint64_t, Cell> cells;
  std::unordered_map<uint64_t, Cell::Value> in_flight;
  std::set<std::pair<uint32_t, uint32_t>> racing_code;
  std::map<std::tuple<uint32_t, uint32_t, Kind, uint32_t>, Span> activity;
  std::string races, text;

  void apply(const Event& event) {
    TrackedLaunch& launch = launches[event.launch];
    switch (event.kind) {
      case Kind::start:
        launch.threads.resize(launch.shape.blocks * launch.shape.threads);
        launch.ordinal = ++started[launch.shape.stream];
        launch.first_id = next_id;
        launch_by_first_id[next_id] = event.launch;
        next_id += 4 * launch.threads.size();
        return;
      case Kind::ordered:
        launch.before = finished[launch.shape.stream];
        return;
      case Kind::finish:
        return finish(launch);
      case Kind::fence:
        return fence(launch, event);
      case Kind::barrier:
        return barrier(launch, event);
      default:
        break;
    }
    for (uint64_t address = event.address, end = address + event.bytes; address < end;) {
      const uint64_t count = std::min(end - address, 16 - address % 16);
      const uint16_t bytes = ((1u << count) - 1) << address % 16;
      if (event.kind == Kind::land) land(cells[address / 16], bytes, event);
      else access(cells[address / 16], bytes, launch, event);
      address += count;
    }
    if (event.space != Space::symmetric || event.kind == Kind::land) return;
    const Span span = {event.address, event.step, event.step};
    activity.try_emplace({event.launch, event.code, event.kind, event.owner}, span)
        .first->second.last = event.step;
  }

  void finish(TrackedLaunch& launch) {
    std::vector<Clock> clocks = {launch.before};
    for (const TrackedThread& thread : launch.threads) {
      clocks.push_back(thread.known);
      clocks.insert(clocks.end(), thread.seen_own_rank.begin(), thread.seen_own_rank.end());
      clocks.insert(clocks.end(), thread.seen_peers.begin(), thread.seen_peers.end());
    }
    const Clock all = join(std::move(clocks), {{launch.shape.stream, launch.ordinal}});
    // Entries for threads of launches that it knows to be over say nothing more.
    std::vector<Entry> kept;
    for (const Entry& entry : *all) {
      if (entry.id >= RANK_IDS) {
        const TrackedLaunch& of =
            launches[std::prev(launch_by_first_id.upper_bound(entry.id))->second];
        if (time_of(all, of.shape.stream) >= of.ordinal) continue;
      }
      kept.push_back(entry);
    }
    finished[launch.shape.stream] = join({}, std::move(kept));
    launch.threads = std::vector<TrackedThread>();
  }

  Clock snapshot(const TrackedLaunch& launch, uint32_t thread) const {
    return join({launch.before, launch.threads[thread].known}, {{launch.ids(thread)[0], now}});
  }

  static void acquire(TrackedThread& thread, std::vector<Clock>& seen) {
    seen.push_back(thread.known);
    thread.known = join(std::move(seen));
    seen.clear();
  }

  void fence(TrackedLaunch& launch, const Event& event) {
    TrackedThread& thread = launch.threads[event.thread];
    acquire(thread, thread.seen_own_rank);
    if (event.scope == Scope::system) acquire(thread, thread.seen_peers);
    thread.fenced_gpu = snapshot(launch, event.thread);
    if (event.scope == Scope::system) thread.fenced_system = thread.fenced_gpu;
  }

  void barrier(TrackedLaunch& launch, const Event& event) {
    const uint32_t id = launch.ids(event.thread)[1 + int(event.scope)],
                   first = (id - launch.first_id) / 4;
    const bool is_warp = event.scope == Scope::warp,
               some_lanes = is_warp && event.detail != 0xffffffff;
    const uint32_t count =
        is_warp ? 32
                : launch.shape.threads * (event.scope == Scope::cluster ? launch.shape.cluster : 1);
    std::vector<TrackedThread*> members;
    std::vector<Entry> entries;
    if (!some_lanes) entries.push_back({id, now});
    for (uint32_t i = 0; i < count; ++i) {
      if (is_warp && !(event.detail >> i & 1)) continue;
      members.push_back(&launch.threads[first + i]);
      if (some_lanes) entries.push_back({launch.ids(first + i)[0], now});
    }
    pool(members, &TrackedThread::known, std::move(entries));
    // One thread's fence serves another's flag across a barrier, as it does on hardware.
    pool(members, &TrackedThread::fenced_gpu);
    pool(members, &TrackedThread::fenced_system);
    for (auto seen : {&TrackedThread::seen_own_rank, &TrackedThread::seen_peers}) {
      std::vector<Clock> clocks;
      for (TrackedThread* member : members)
        clocks.insert(clocks.end(), (member->*seen).begin(), (member->*seen).end());
      if (const Clock all = join(std::move(clocks)))
        for (TrackedThread* member : members) member->*seen = {all};
    }
  }

  static void pool(const std::vector<TrackedThread*>& members, Clock TrackedThread::* clock,
                   std::vector<Entry> entries = {}) {
    std::vector<Clock> clocks;
    for (const TrackedThread* member : members) clocks.push_back(member->*clock);
    const Clock all = join(std::move(clocks), std::move(entries));
    for (TrackedThread* member : members) member->*clock = all;
  }

  bool happens_before(const Access& earlier, const Access& later) const {
    if (earlier.launch == later.launch && earlier.thread == later.thread) return true;
    const TrackedLaunch &theirs = launches[earlier.launch], &ours = launches[later.launch];
    for (const Clock* clock : {&ours.before, &ours.threads[later.thread].known}) {
      if (time_of(*clock, theirs.shape.stream) >= theirs.ordinal) return true;
      for (const uint32_t id : theirs.ids(earlier.thread))
        if (time_of(*clock, id) >= earlier.time) return true;
    }
    return false;
  }

  void access(Cell& cell, uint16_t bytes, TrackedLaunch& launch, const Event& event) {
    const Access current = {event.launch, event.thread, event.code, bytes,
                            event.kind,   event.order,  now,        event.step};
    const bool writes = event.kind != Kind::read, ordered = event.order != Order::plain;
    cell.symmetric |= event.space == Space::symmetric;
    if (ordered && event.kind != Kind::write) observe(cell, bytes, launch, event);
    if (event.kind == Kind::consume)  // it has seen these writes, so it comes after them
      for (const Cell::Value& value : cell.values)
        for (Access& write : cell.accesses[true][true])
          if (write.time == value.written) write.bytes &= ~bytes;

    for (const bool they_write : {true, false})
      for (const bool they_are_ordered : {false, true})
        if ((writes || they_write) && !(ordered && they_are_ordered))
          for (const Access& earlier : cell.accesses[they_write][they_are_ordered])
            if (earlier.bytes & bytes && !happens_before(earlier, current))
              note_race(earlier, current, event);

    if (writes && !ordered) {  // whatever races with those will race with this
      for (auto& by_order : cell.accesses)
        for (auto& accesses : by_order) forget(accesses, bytes);
      forget(cell.values, bytes);
    }
    auto& history = cell.accesses[writes][ordered];
    if (!history.empty() && history.back().launch == current.launch &&
        history.back().thread == current.thread && history.back().bytes == bytes)
      history.pop_back();
    history.push_back(current);
    if (writes && ordered) publish(cell, bytes, launch, event);
  }

  void observe(const Cell& cell, uint16_t bytes, TrackedLaunch& launch, const Event& event) {
    TrackedThread& thread = launch.threads[event.thread];
    for (const Cell::Value& value : cell.values) {
      if (!(value.bytes & bytes)) continue;
      const bool own = value.carried.rank == launch.shape.stream;
      const Clock& clock = own ? value.carried.to_own_rank : value.carried.to_peers;
      auto& seen = own ? thread.seen_own_rank : thread.seen_peers;
      if (event.order == Order::acquire) thread.known = join({thread.known, clock});
      else if (std::find(seen.begin(), seen.end(), clock) == seen.end()) seen.push_back(clock);
    }
  }

  void publish(Cell& cell, uint16_t bytes, const TrackedLaunch& launch, const Event& event) {
    const TrackedThread& thread = launch.threads[event.thread];
    Cell::Value value = {
        bytes,
        now,
        {thread.fenced_gpu ? thread.fenced_gpu : launch.before,
         thread.fenced_system ? thread.fenced_system : launch.before, launch.shape.stream}};
    if (event.order == Order::release)
      value.carried.to_own_rank = value.carried.to_peers = snapshot(launch, event.thread);
    if (event.detail) {
      in_flight[event.detail] = value;
      return;
    }
    for (const Cell::Value& old : cell.values) {  // an update passes on what it overwrites
      if (event.kind != Kind::update || !(old.bytes & bytes)) continue;
      value.carried.to_own_rank = join({value.carried.to_own_rank, old.carried.to_own_rank});
      if (event.owner != launch.shape.rank)  // so it has system scope
        value.carried.to_peers = join({value.carried.to_peers, old.carried.to_peers});
    }
    forget(cell.values, bytes);
    cell.values.push_back(value);
  }

  void land(Cell& cell, uint16_t bytes, const Event& event) {
    const auto found = in_flight.find(event.detail);
    if (found == in_flight.end()) return;
    forget(cell.values, bytes);
    cell.values.push_back({bytes, found->second.written, found->second.carried});
    if (!(found->second.bytes &= ~bytes)) in_flight.erase(found);
  }

  void note_race(const Access& earlier, const Access& later, const Event& event) {
    if (racing_code.size() >= MAX_RACES ||
        !racing_code.insert(std::minmax(earlier.code, later.code)).second)
      return;
    const auto describe = [](const Access& access) {
      return object({{"launch", number(access.launch)},
                     {"thread", number(access.thread)},
                     {"code", number(access.code)},
                     {"writes", number(access.kind != Kind::read)},
                     {"step", number(access.step)}});
    };
    append(races, object({{"earlier", describe(earlier)},
                          {"later", describe(later)},
                          {"owner", std::to_string(int32_t(event.owner))},
                          {"address", number(event.address)},
                          {"bytes", number(event.bytes)}}));
  }
};

}  // namespace
}  // namespace emulator

using emulator::Tracker;

extern "C" {
__attribute__((visibility("default"))) void* wb_tracker_new() { return new Tracker; }
__attribute__((visibility("default"))) void wb_tracker_delete(void* tracker) {
  delete static_cast<Tracker*>(tracker);
}
__attribute__((visibility("default"))) void wb_tracker_feed(void* tracker, const wb_job* job) {
  static_cast<Tracker*>(tracker)->feed(*job);
}
__attribute__((visibility("default"))) const char* wb_tracker_report(void* tracker) {
  return static_cast<Tracker*>(tracker)->report();
}
}
