// Helix exchange and merge in one: a thread sends its pack of an entry to each rank that owns it,
// and merges the packs that the same thread of every peer sends back.
//
// Buffer on each rank:  [block][step of a lap][source rank][a pack a thread, then one a team]
// The data is its own flag, and its reader empties the place again. Places are reused in the next
// lap, after a meeting that their readers came to with them emptied. Comm::send turns some zeros
// negative, which changes neither a weight nor a sum that starts at zero.
#include "collectives/helix_softmax.cuh"

// With `single` there is one step, and a thread finds its rows before the dependency wait.
__global__ void __launch_bounds__(256, WB_RANKS <= 2 ? 4 : 2)
    helix_reduce(wb::Launch launch, const char* o, const char* stats, char* out, float* lse,
                 wb::List<long> strides, int inner, bool nested, int entries, int packs, int team,
                 int kind, int steps, int lap, bool single) {
  const int size = launch.size(), rank = launch.rank(), threads = blockDim.x;
  const Field partials(o, strides, 0), statistics(stats, strides, 1), merged(out, strides, 2);
  const auto task_of = [&](int step) WB_LAMBDA { return Task(step, entries, packs, team); };
  const auto load = [&](const Task& task, int base, Pack(&held)[BATCH + 1], bool own) WB_LAMBDA {
    const Entries entry(task.entry, inner, nested);
    const int of_stats = base + task.member;
    if (task.in_entry && task.member < BATCH && of_stats < size && (of_stats == rank) == own)
      held[BATCH] = load_statistics(statistics.row(entry, of_stats), kind);
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (task.in_row && base + i < size && (base + i == rank) == own)
        held[i] = reinterpret_cast<const Pack*>(partials.row(entry, base + i))[task.pack];
  };
  const Task first = task_of(0);

  launch.wait_for_predecessor();  // earlier launches are done with the tensors and the epoch
  launch.release_successor();
  wb::phase("send");
  Pack held[BATCH + 1] = {};
  load(first, 0, held, false);
  wb::Comm comm = launch.enter();
  const int source_packs = threads + threads / BATCH;
  const int of_team = threads + threadIdx.x / team;
  const auto slots = [&](int step, int source) WB_LAMBDA {
    const int place = single ? blockIdx.x : blockIdx.x * lap + step % lap;
    return comm.buffer<Pack>() + (place * size + source) * source_packs;
  };
  const auto peer_with_statistics = [&](const Task& task, int base) WB_LAMBDA {
    const int peer = base + task.member;
    return task.in_entry && task.member < BATCH && peer < size && peer != rank ? peer : -1;
  };
  const auto peer_with_pack = [&](const Task& task, int peer) WB_LAMBDA {
    return task.in_row && peer < size && peer != rank ? peer : -1;
  };

  const auto send = [&](int step, bool loaded) WB_LAMBDA {
    const Task task = task_of(step);
    for (int base = 0; base < size; base += BATCH) {
      if (base > 0 || !loaded) load(task, base, held, false);
      if (const int peer = peer_with_statistics(task, base); peer >= 0)
        comm.send(peer, slots(step, rank) + of_team, held[BATCH]);
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (peer_with_pack(task, base + i) >= 0)
          comm.send(base + i, slots(step, rank) + threadIdx.x, held[i]);
    }
  };

  const auto merge = [&](int step) WB_LAMBDA {
    const Task task = task_of(step);
    Merger merger(kind, team);
    for (int base = 0; base < size; base += BATCH) {
      load(task, base, held, true);
      comm.receive(held, [&](int i) WB_LAMBDA {
        const int peer =
            i < BATCH ? peer_with_pack(task, base + i) : peer_with_statistics(task, base);
        return wb::Expected{peer, i < BATCH ? slots(step, base + i) + threadIdx.x
                                            : slots(step, base + task.member) + of_team};
      });
      const int count = min(size - base, BATCH);
      merger.add(held, count, held[BATCH], task.in_entry && task.member < count);
    }
    merger.store(task, merged.row(Entries(task.entry, inner, nested)), lse);
  };

  // Within a lap, sends run a step ahead of merges, so that a poll seldom has to be repeated.
  send(0, true);
  comm.greet();
  for (int step = 0; step < (single ? 1 : steps); ++step) {
    const bool more = !single && step + 1 < steps, ends_lap = more && (step + 1) % lap == 0;
    if (more && !ends_lap) send(step + 1, false);
    wb::phase("merge");
    merge(step);
    if (!ends_lap) continue;
    wb::phase("meet");
    comm.meet(step / lap);  // every peer has emptied this lap's places
    send(step + 1, false);
  }
  wb::phase("leave");
  comm.leave();  // no peer gets two calls ahead
}
