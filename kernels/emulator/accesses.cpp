// Tensors and shared memory. The compiler calls these hooks before each of a kernel's loads and
// stores, so one that strays is stopped before it happens.
#include <dlfcn.h>

#include <algorithm>
#include <cstring>

#include "emulator/machine.h"

namespace emulator {
namespace {

bool within(uint64_t address, uint64_t bytes, uint64_t begin, uint64_t end) {
  return address >= begin && address <= end && bytes <= end - address;
}

Block* first_of_cluster(const Thread& thread) {
  return thread.block - thread.block->index % thread.launch->cluster;
}

SharedArray& shared_array(Block& block, const void* key, uint64_t bytes) {
  for (SharedArray& array : block.shared)
    if (array.key == key) return array;
  // The slack keeps an overrun out of the next array. It starts as NaN, as nothing clears it on a
  // GPU.
  std::unique_ptr<char[]> storage(new char[bytes + 512]);
  std::memset(storage.get(), 0xff, bytes + 512);
  const uint64_t begin = (uint64_t(storage.get()) + 255) / 128 * 128;
  return block.shared.emplace_back(SharedArray{key, begin, bytes, std::move(storage)});
}

const SharedArray* shared_array_at(const Thread& thread, uint64_t address, uint64_t bytes) {
  for (uint32_t b = 0; b < thread.launch->cluster; ++b)
    for (const SharedArray& array : first_of_cluster(thread)[b].shared)
      if (within(address, bytes, array.begin, array.begin + array.bytes)) return &array;
  return nullptr;
}

// String literals, constants and __device__ variables.
bool in_library(const Launch& launch, uint64_t address) {
  static uint64_t last_page, last_library;
  if (address / 4096 == last_page && launch.library == last_library) return true;
  Dl_info found;
  if (!dladdr(reinterpret_cast<void*>(address), &found) ||
      uint64_t(found.dli_fbase) != launch.library)
    return false;
  last_page = address / 4096;
  last_library = launch.library;
  return true;
}

void touch(Thread& thread, Kind kind, Order order, uint64_t address, uint64_t bytes) {
  const Launch& launch = *thread.launch;
  bool in_tensor = false;
  for (uint32_t i = 0; i < launch.tensor_count && !in_tensor; ++i)
    in_tensor = within(address, bytes, launch.tensors[i].begin, launch.tensors[i].end);
  const wb_region* region = in_tensor ? nullptr : region_at(address, bytes);
  // A kernel reaches its peers only through the verbs.
  in_tensor |= region && (region->owner == COMMON || uint32_t(region->owner) == launch.rank ||
                          launch.is_host());
  const SharedArray* shared = in_tensor ? nullptr : shared_array_at(thread, address, bytes);
  if (!in_tensor && !shared) {
    if (bytes == 0 || in_library(launch, address)) return;
    fault(std::string(kind == Kind::read ? "reads " : "writes ") + std::to_string(bytes) +
              " bytes out of bounds of its rank's tensors and its shared memory",
          address);
  }
  if (in_tensor) require_predecessor(thread);
  if (kind == Kind::write && order == Order::plain) *machine->job.progress += 1;
  if (order != Order::plain) give_way();  // it may be spinning
  else if (thread.polled.empty()) perhaps_give_way();
  const Space space = region ? Space::symmetric : in_tensor ? Space::tensor : Space::shared;
  log(thread,
      access_event(kind, order, space, region ? region->owner : launch.rank, address, bytes));
}

inline void hook(Kind kind, Order order, const void* pointer, uint64_t bytes, uint64_t code) {
  Thread& thread = *machine->current;
  const uint64_t address = uint64_t(pointer);
  const wb_range& parameters = thread.launch->parameters;
  if (thread.fiber->holds(address) || within(address, bytes, parameters.begin, parameters.end))
    return;
  touch(called_from(code), kind, order, address, bytes);
}

}  // namespace

const wb_region* region_at(uint64_t address, uint64_t bytes) {
  const wb_region *first = machine->job.regions, *last = first + machine->job.region_count;
  const wb_region* after = std::partition_point(
      first, last, [&](const wb_region& region) { return region.range.begin <= address; });
  if (after == first) return nullptr;
  return within(address, bytes, after[-1].range.begin, after[-1].range.end) ? after - 1 : nullptr;
}

}  // namespace emulator

using namespace emulator;

#define WB_HOOK(name, kind, order, bytes) \
  WB_EXPORT void name(void* address) { hook(Kind::kind, Order::order, address, bytes, WB_CALLER); }
#define WB_HOOKS(prefix, order, bytes)                      \
  WB_HOOK(__tsan_##prefix##read##bytes, read, order, bytes) \
  WB_HOOK(__tsan_##prefix##write##bytes, write, order, bytes)
#define WB_ALL_HOOKS(bytes)           \
  WB_HOOKS(, plain, bytes)            \
  WB_HOOKS(unaligned_, plain, bytes)  \
  WB_HOOKS(volatile_, relaxed, bytes) \
  WB_HOOKS(unaligned_volatile_, relaxed, bytes)
WB_ALL_HOOKS(1)
WB_ALL_HOOKS(2)
WB_ALL_HOOKS(4)
WB_ALL_HOOKS(8)
WB_ALL_HOOKS(16)

WB_EXPORT void __tsan_init() {}
WB_EXPORT void __tsan_read_range(void* address, long bytes) {
  hook(Kind::read, Order::plain, address, bytes, WB_CALLER);
}
WB_EXPORT void __tsan_write_range(void* address, long bytes) {
  hook(Kind::write, Order::plain, address, bytes, WB_CALLER);
}

WB_EXPORT void* wb_memcpy(void* to, const void* from, unsigned long bytes) {
  hook(Kind::read, Order::plain, from, bytes, WB_CALLER);
  hook(Kind::write, Order::plain, to, bytes, WB_CALLER);
  return std::memmove(to, from, bytes);
}
WB_EXPORT void* wb_memset(void* to, int byte, unsigned long bytes) {
  hook(Kind::write, Order::plain, to, bytes, WB_CALLER);
  return std::memset(to, byte, bytes);
}

WB_EXPORT wb_place wb_place_of(const void* pointer, unsigned bytes) {
  const uint64_t address = uint64_t(pointer);
  const wb_region* region = region_at(address, bytes);
  if (!region) {
    called_from(WB_CALLER);
    fault("uses a verb on memory that is neither pinned nor in a window", address);
  }
  const auto [begin, end] = region->range;
  return {begin, long(address - begin), 0, long(end - begin), region->owner, bytes, bytes};
}

WB_EXPORT void wb_copy(void* to, const void* from, unsigned long bytes) {
  constexpr unsigned long PIECE = 1 << 20;  // a place counts its bytes in 32 bits
  for (unsigned long done = 0; done < bytes; done += PIECE) {
    const unsigned piece = std::min(PIECE, bytes - done);
    char* target = static_cast<char*>(to) + done;
    const char* source = static_cast<const char*>(from) + done;
    hook(Kind::read, Order::plain, source, piece, WB_CALLER);
    if (const wb_region* region = region_at(uint64_t(source), piece))
      count_read(*machine->current, region->owner, piece);
    if (region_at(uint64_t(target), piece)) {
      wb_place place = wb_place_of(target, piece);
      place.alignment = 1;
      store(called_from(WB_CALLER), place, Order::plain, source);
    } else {
      hook(Kind::write, Order::plain, target, piece, WB_CALLER);
      std::memmove(target, source, piece);
    }
  }
}

// A misaligned access works on a CPU, and would kill the CUDA context on a GPU.
WB_EXPORT void __ubsan_handle_type_mismatch_v1(void*, uint64_t address) {
  called_from(WB_CALLER);
  fault("uses a misaligned pointer", address);
}

WB_EXPORT void wb_before_atomic(void* address, unsigned bytes) {
  hook(Kind::update, Order::relaxed, address, bytes, WB_CALLER);
}

WB_EXPORT void* wb_shared(const void* key, unsigned long bytes) {
  Thread& thread = *machine->current;
  return reinterpret_cast<void*>(
      shared_array(*thread.block, key, key ? bytes : thread.launch->shared_bytes).begin);
}

WB_EXPORT void* wb_shared_of_block(void* ours, int block_in_cluster) {
  Thread& thread = *machine->current;
  const SharedArray& array = *shared_array_at(thread, uint64_t(ours), 1);
  const uint64_t offset = uint64_t(ours) - array.begin;
  Block& block = first_of_cluster(thread)[block_in_cluster];
  return reinterpret_cast<void*>(shared_array(block, array.key, array.bytes).begin + offset);
}
