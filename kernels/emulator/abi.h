// What a compiled kernel may ask of the emulator. Kernels are also compiled with ThreadSanitizer's
// instrumentation, whose hooks the emulator defines (accesses.cpp), so it sees every other access.
#pragma once

extern "C" {

// An access to symmetric memory.
struct wb_place {
  unsigned long long base;
  long offset, first, last;
  int owner;
  unsigned bytes, alignment;
};

// In place of a peer: any thread of the host, Python's too; or one that the emulator runs itself.
enum wb_awaited { WB_ANY_HOST_THREAD = -1, WB_NATIVE_THREAD = -2 };

enum wb_index_kind { WB_THREAD, WB_BLOCK, WB_THREADS, WB_BLOCKS, WB_LOCAL_RANK, WB_CALL };
__attribute__((const)) unsigned wb_index(wb_index_kind kind);
__attribute__((const)) int wb_cluster_blocks();
unsigned long long wb_now();

void* wb_shared(const void* key, unsigned long bytes);  // key == nullptr: the dynamic array
void* wb_shared_of_block(void* ours, int block_in_cluster);

int wb_sync_block(int vote);  // returns how many threads voted
void wb_sync_cluster();
void wb_sync_warp(unsigned mask);
unsigned long long wb_shuffle(unsigned mask, unsigned long long value, int source,
                              unsigned* ballot);

void wb_wait_for_predecessor();
void wb_release_successor();

void wb_require_peer(int peer, int size);
wb_place wb_place_of(const void* address, unsigned bytes);  // in a region (job.h)
void wb_load(wb_place place, int order, void* value);
void wb_store(wb_place place, int order, const void* value);
void wb_clear_received(wb_place place);
unsigned long long wb_update(wb_place place, bool add, unsigned long long operand);
void wb_fence(bool system_scope);
bool wb_pause(int peer, const char* file, int line);

void wb_copy(void* to, const void* from, unsigned long bytes);  // its stores may land late
bool wb_next_step(bool was_busy);  // between a host thread's steps; false once the job is over

void wb_before_atomic(void* address, unsigned bytes);
void wb_yield();
void wb_trap(const char* why);
void* wb_memcpy(void* to, const void* from, unsigned long bytes);
void* wb_memset(void* to, int byte, unsigned long bytes);
}
