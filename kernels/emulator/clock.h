// Vector clocks that stay small with thousands of threads. They are sparse, immutable and shared,
// and one entry can stand for a whole warp, block, cluster or rank.
#pragma once
#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

namespace emulator {

struct Entry {
  uint32_t id;
  uint64_t time;
};

using Clock = std::shared_ptr<const std::vector<Entry>>;  // sorted by id; null knows nothing

inline uint64_t time_of(const Clock& clock, uint32_t id) {
  if (!clock) return 0;
  const auto found = std::partition_point(clock->begin(), clock->end(),
                                          [&](Entry entry) { return entry.id < id; });
  return found != clock->end() && found->id == id ? found->time : 0;
}

inline Clock join(std::vector<Clock> clocks, std::vector<Entry> entries = {}) {
  std::sort(clocks.begin(), clocks.end());
  clocks.erase(std::unique(clocks.begin(), clocks.end()), clocks.end());
  clocks.erase(std::remove(clocks.begin(), clocks.end(), nullptr), clocks.end());
  if (entries.empty() && clocks.size() <= 1) return clocks.empty() ? nullptr : clocks[0];
  for (const Clock& clock : clocks) entries.insert(entries.end(), clock->begin(), clock->end());
  std::sort(entries.begin(), entries.end(),
            [](Entry a, Entry b) { return a.id != b.id ? a.id < b.id : a.time > b.time; });
  entries.erase(
      std::unique(entries.begin(), entries.end(), [](Entry a, Entry b) { return a.id == b.id; }),
      entries.end());
  return std::make_shared<const std::vector<Entry>>(std::move(entries));
}

}  // namespace emulator
