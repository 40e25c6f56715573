import torch

import workbench as wb

FP8 = torch.float8_e4m3fn
CONVERT = wb.Kernel("""
#include "device/quantize.cuh"
__global__ void convert(const float* x, T* fp8, float* back, int8_t* int8, long count) {
  for (long at = threadIdx.x * 16; at < count; at += blockDim.x * 16) {
    wb::Floats<T> values;
    for (int i = 0; i < 16; ++i) values.at[i] = x[at + i];
    const wb::Pack pack = wb::to_pack(values);
    wb::store_pack(fp8 + at, pack, 16, true);
    for (int i = 0; i < 16; ++i) back[at + i] = wb::to_floats<T>(pack).at[i];
    for (int i = 0; i < 16; i += 4) *(wb::u32*)(int8 + at + i) = wb::to_int8x4(values.at + i);
  }
}""")


def convert(world, x):
    outputs = [
        [torch.empty(len(x), dtype=dtype, device=device) for device in world.devices]
        for dtype in (FP8, torch.float32, torch.int8)
    ]
    CONVERT(world, x.to(world.devices[0]), *outputs, len(x))
    return [each[0].cpu() for each in outputs]


def test_conversions_have_the_bits_of_torch(backend):
    # Every tie of both formats is a bfloat16, so these are the ties and their two neighbours.
    bits = torch.arange(1 << 16, dtype=torch.int32) << 16
    x = torch.cat([bits - 1, bits, bits + 1]).view(torch.float32)
    with wb.World(1, backend=backend) as world:
        fp8, back, int8 = convert(world, x)
    number = ~x.isnan()
    expected = x.clamp(-448, 448).to(FP8)
    assert torch.equal(fp8.view(torch.uint8)[number], expected.view(torch.uint8)[number])
    assert torch.equal(back[number], expected.float()[number]) and back[~number].isnan().all()
    assert torch.equal(int8[number], x.clamp(-127, 127).round().to(torch.int8)[number])


def test_conversions_compile_with_and_without_the_instruction(compile_for_gpus):
    assert compile_for_gpus(lambda world: convert(world, torch.zeros(16))) == {"kernel"}
