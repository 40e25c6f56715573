// The GPU's two steps: wait for the layer, and hand it back.
//
// `held` keeps the word in device memory between them, which saves the second a trip to the host.
#include "balance/signal.cuh"
#include "device/host.cuh"

__global__ void __launch_bounds__(32, 1)
    signal_stage(wb::Launch launch, wb::u64* signal, wb::u64* held, int* enabled, bool hand_back) {
  using namespace layer_signal;
  launch.wait_for_predecessor();  // earlier launches are done with the layer
  launch.release_successor();
  const wb::Host host(launch);

  if (hand_back) {
    const wb::u64 word = held ? *held : host.load(signal);
    // The release puts this step's reads of the weights before the host's writes.
    if (!(word & STOPPED)) host.store<wb::Order::release>(signal, word | HOST_OWNS);
    return;
  }
  wb::u64 word;
  const bool given = host.wait_until([&]() WB_LAMBDA {
    word = host.load<wb::Order::acquire>(signal);  // the host's writes come before later launches
    if (word & HOST_OWNS) word |= host.load(signal + STOP_WORD);
    return !(word & HOST_OWNS) || word & STOPPED;
  });
  *held = given ? word : STOPPED;  // a layer that never came is not ours to hand back
  *enabled = given && !(word & (SKIPS_STATISTICS | STOPPED));
}
