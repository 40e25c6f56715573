// Ordered accesses to pinned memory for Python, which has none (workbench/runtime/host.py).
#define WB_EXPORT extern "C" __attribute__((visibility("default")))

WB_EXPORT unsigned long long wb_load_word(const unsigned long long* from) {
  return __atomic_load_n(from, __ATOMIC_ACQUIRE);
}

WB_EXPORT void wb_store_word(unsigned long long* to, unsigned long long value) {
  __atomic_store_n(to, value, __ATOMIC_RELEASE);
}
