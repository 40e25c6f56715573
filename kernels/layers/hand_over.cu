// Puts `bytes` of this rank's caches into its peer's, or waits for the peer's puts.
//
// The caches are the window, so nothing is staged. Every block of a sending launch raises the
// request's signal once, after its share has landed; the receiver knows how many make a request.
// It is the caller who knows that the peer's blocks are free.
#include "device/port.cuh"

__global__ void __launch_bounds__(256, 1)
    hand_over(const wb::PortHandle* handle, const wb::WindowHandle* caches, int peer, int signal,
              long to, long from, long bytes, long awaited) {
  wb::Port port(handle);
  const auto block = wb::Team::block();
  if (bytes > 0) {
    const long share = wb::ceil_div(bytes, 16l * gridDim.x) * 16, start = blockIdx.x * share;
    if (start < bytes) {
      port.put(port.at<char>(peer, caches) + (to + start),
               port.at<char>(port.rank(), caches) + (from + start), min(share, bytes - start), {},
               block);
    }
    port.signal(peer, signal, block);  // this block's share comes before the peer's reads
  }
  if (awaited > 0 && blockIdx.x == 0) port.take_signal(peer, signal, awaited, block);
}
