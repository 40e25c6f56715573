// The least that a host thread can do for a kernel: answer word 0 in word 16.
#include "host/thread.h"

bool wb::host::step(Thread& thread) {
  u64* words = thread.argument<u64*>(0);
  const u64 asked = thread.load(words);
  if (asked == words[32]) return false;
  thread.store(words + 16, words[32] = asked);
  return true;
}
