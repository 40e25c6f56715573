// The copy floor: a plain copy, with four loads in flight for each thread.
__global__ void __launch_bounds__(256) copy_floor(const wb::Pack* from, wb::Pack* to, long packs) {
  const long first = long(blockIdx.x) * blockDim.x * 4 + threadIdx.x;
  wb::Pack held[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (first + i * blockDim.x < packs) held[i] = from[first + i * blockDim.x];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (first + i * blockDim.x < packs) to[first + i * blockDim.x] = held[i];
}
