// Throughput: every rank puts x to the next, in pieces, from many producers at once.
//
// A producer is a thread or a block. In each round it puts its `burst` pieces and flushes. Blocks
// of the same index deal with each other: READY goes back round the circle, and says that the
// block has read its share of the destination; DONE comes from each producer after its last put.
#include "device/port.cuh"
#include "onesided/payload.cuh"
#include "onesided/stopwatch.cuh"

__global__ void __launch_bounds__(512, 2)
    flood(const wb::PortHandle* handle, const wb::WindowHandle* source,
          const wb::WindowHandle* destination, const uint8_t* x, uint8_t* out, long bytes,
          long piece, int burst, bool by_block, int rounds, long* clocks) {
  const wb::Team team = by_block ? wb::Team::block() : wb::Team::thread();
  const int producers = by_block ? 1 : blockDim.x;  // of this block
  const int producer = blockIdx.x * producers + (by_block ? 0 : threadIdx.x);
  using Sharing = wb::PortHandle::Sharing;
  const Sharing sharing = handle->sharing;
  wb::Port port(handle, sharing == Sharing::gpu   ? 0
                        : sharing == Sharing::cta ? blockIdx.x
                                                  : producer);
  const int next = (port.rank() + 1) % port.size();
  const int previous = (port.rank() + port.size() - 1) % port.size();
  const int READY = 2 * blockIdx.x, DONE = READY + 1;

  const long share = producers * burst * piece, first = min(blockIdx.x * share, bytes);
  copy_payload(source->data<uint8_t>() + first, x + first, min(share, bytes - first));
  port.signal(previous, READY, wb::Team::block());
  port.flush(wb::Team::block());  // the timed loop starts with an empty ring
  port.take_signal(next, READY, 1, wb::Team::block());

  const long begin = min(long(producer) * burst * piece, bytes),
             end = min(begin + burst * piece, bytes);
  const auto to = port.at<uint8_t>(next, destination), from = port.at<uint8_t>(port.rank(), source);
  const auto issue = [&]() WB_LAMBDA {
#pragma unroll 1
    for (long at = begin; at < end; at += piece)
      port.put(to + at, from + at, min(piece, end - at), {}, team);
  };
  const auto complete = [&]() WB_LAMBDA { port.flush(wb::Team::block()); };
  time_rounds(clocks, rounds, issue, complete);

  port.signal(next, DONE, team);
  port.take_signal(previous, DONE, producers, wb::Team::block());
  copy_payload(out + first, destination->data<uint8_t>() + first, min(share, bytes - first));
}
