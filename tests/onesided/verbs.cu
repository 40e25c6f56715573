// A user's kernel with every verb. One build serves all the tests, so `trick` picks what it does.
#include "device/port.cuh"

enum Trick { SHIFT, FETCH, VALUES, COUNT, SHARE_A_RING, TRUST_FLUSH, AWAIT, STRAY };

__global__ void verbs(const wb::PortHandle* handle, const wb::WindowHandle* from,
                      const wb::WindowHandle* to, uint8_t* out, int trick, long count, long skip,
                      long place, int peer, int signal) {
  wb::Port port(handle);
  const int rank = port.rank(), next = (rank + 1) % port.size();
  const int previous = (rank + port.size() - 1) % port.size();
  const wb::Team block = wb::Team::block();
  const wb::Team team = trick == SHIFT ? wb::Team::warp() : wb::Team::thread();
  uint8_t* const source = from->data<uint8_t>();

  if (trick == SHARE_A_RING) return port.signal(next, 0);
  if (trick == AWAIT) {
    if (rank == 0) out[0] = port.wait_signal(peer, signal, 1);
    return;
  }
  port.signal(previous, 1, block);  // we have read what the launch before brought
  port.take_signal(next, 1, 1, block);
  if (trick == FETCH) {
    port.get(port.at<uint8_t>(rank, to) + place, port.at<uint8_t>(previous, from) + skip, count,
             block);
    port.flush(block);
  } else if (trick == VALUES) {
    if (threadIdx.x == 0) {
      port.put_value(port.at<wb::u64>(next, to), 0x8877665544332211ull + rank);
      port.put_value(port.at<float>(next, to) + 2, 1.5f);
      port.put_value(port.at<uint8_t>(next, to) + 13, uint8_t(9), 0);
    }
  } else if (int(threadIdx.x) < team.size) {
    // The kernel writes the source itself, so that the put must be ordered after that.
    for (long i = team.lane; trick != STRAY && i < count; i += team.size) source[skip + i] += 1;
    const wb::u64 counted = port.read_counter(3);
    team.sync();
    const wb::Then then = {trick == TRUST_FLUSH ? wb::Then::NONE : signal, trick == COUNT ? 3 : -1};
    port.put(port.at<uint8_t>(trick == STRAY ? peer : next, to) + place,
             port.at<uint8_t>(rank, from) + skip, count, then, team);
    if (trick == COUNT && port.wait_counter(3, counted + 1))
      for (long i = 0; i < count; ++i) source[skip + i] = 0;
    port.flush(team);
  }
  if (trick != FETCH && trick != TRUST_FLUSH) port.take_signal(previous, 0, 1, block);
  for (long i = threadIdx.x; i < long(to->bytes); i += blockDim.x) out[i] = to->data<uint8_t>()[i];
}
