// Merges what a Helix exchange delivered. It does not communicate.
#include "collectives/helix_softmax.cuh"

__global__ void __launch_bounds__(256, 2)
    helix_merge(wb::Launch launch, const char* o, const char* stats, char* out, float* lse,
                wb::List<long> strides, int inner, bool nested, int entries, int packs, int team,
                int kind, int shards, int steps) {
  const Field partials(o, strides, 0), statistics(stats, strides, 1), merged(out, strides, 2);

  launch.wait_for_predecessor();  // earlier launches are done with the tensors
  launch.release_successor();
  for (int step = 0; step < steps; ++step) {
    const Task task(step, entries, packs, team);
    const Entries entry(task.entry, inner, nested);
    Merger merger(kind, team);
    for (int base = 0; base < shards; base += BATCH) {
      const int count = min(shards - base, BATCH);
      const bool brings = task.in_entry && task.member < count;
      Pack held[BATCH + 1] = {};
      if (brings) held[BATCH] = load_statistics(statistics.row(entry, base + task.member), kind);
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (i < count && task.in_row)
          held[i] = reinterpret_cast<const Pack*>(partials.row(entry, base + i))[task.pack];
      merger.add(held, count, held[BATCH], brings);
    }
    merger.store(task, merged.row(entry), lse);
  }
}
