// Stands in for the layers before and after a call under check: reads and rewrites bytes from all
// over a tensor, so that a peer's write that is too early or too late races with something.
__global__ void touch(uint8_t* bytes, long count, int zero) {
  if (count >= blockDim.x) bytes[(count - 1) * threadIdx.x / (blockDim.x - 1)] ^= zero;
}
