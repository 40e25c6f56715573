// The host's side of the live balancer, for the ranks of one device. When they have all handed a
// layer back it makes the copies that are due, and gives the layer to them again.
//
// It takes orders from the planner through a mailbox for each layer (workbench/balance/mailbox.py).
#include "balance/signal.cuh"
#include "host/thread.h"

using wb::u64;
using wb::host::Thread;

namespace {

struct Copy {
  void* to;
  const void* from;
  u64 bytes;
};

struct Mailbox {
  // Set once.
  u64 ranks, interval;
  u64** signals;
  Copy *survey, *job;  // a copy of each rank's load; weights and routing tables
  // The planner's. Jobs are numbered from 1, and each waits for the one before it to be done.
  u64 announced, notice;  // a job that is coming, and how many steps may pass until it is posted
  u64 posted, due, copies;
  // This thread's.
  u64 iteration;  // the next to give
  u64 windows, done;
  u64 noted, limit;  // the announced job, and the first iteration that waits for it
};

void copy_all(Thread& thread, const Copy* copies, u64 count) {
  for (u64 i = 0; i < count; ++i) thread.copy(copies[i].to, copies[i].from, copies[i].bytes);
  thread.finish();
}

bool serve(Thread& thread, Mailbox& box) {
  const u64 announced = thread.load(&box.announced), iteration = box.iteration;
  const bool is_news = announced != box.noted;
  if (is_news) {
    box.limit = iteration + box.notice;
    thread.store(&box.noted, announced);
  }
  // The acquires put the ranks' last step before the copies.
  for (u64 rank = 0; rank < box.ranks; ++rank)
    if (!(thread.load(box.signals[rank]) & layer_signal::HOST_OWNS)) return is_news;

  if (iteration / box.interval > box.windows) {
    copy_all(thread, box.survey, box.ranks);
    thread.store(&box.windows, iteration / box.interval);
  }
  const u64 posted = thread.load(&box.posted);
  if (posted != box.done && iteration >= box.due) {
    copy_all(thread, box.job, box.copies);
    thread.store(&box.done, posted);
  }
  if (posted < announced && iteration >= box.limit) return is_news;

  thread.store(&box.iteration, iteration + 1);
  // The releases put the copies before the ranks' next step.
  for (u64 rank = 0; rank < box.ranks; ++rank)
    thread.store(box.signals[rank], iteration << layer_signal::ITERATION_SHIFT);
  return true;
}

}  // namespace

// Its arguments are the number of layers, and their mailboxes.
bool wb::host::step(Thread& thread) {
  bool worked = false;
  for (u64 layer = 0; layer < thread.argument(0); ++layer)
    worked |= serve(thread, *thread.argument<Mailbox*>(1 + layer));
  return worked;
}
