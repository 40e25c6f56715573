// act(x + bias) / scale, or with a gate, act(gate + gate_bias) * (x + bias) / scale.
//
// Inputs have rows of `stride` elements, and x starts at `offset`: gate and x may be the two halves
// of one tensor. The chunks of all rows are dealt out evenly, whatever the width.
#include "layers/activation.cuh"
#include "layers/arrays.cuh"

using namespace wb::layers;

__global__ void __launch_bounds__(256, 4)
    activation(wb::Start start, const void* x, const void* gate, const void* bias,
               const void* gate_bias, const void* scale, void* out, long chunks,
               wb::Constant<int> width, wb::Constant<int> offset, wb::Constant<int> stride,
               wb::Constant<int> function, wb::Constant<long> types, wb::Constant<bool> whole,
               wb::Constant<int> items, wb::Constant<bool> strides) {
  Typed typed{types, whole};
  const Array input = typed(x), gates = typed(gate), biases = typed(bias),
              gate_biases = typed(gate_bias), scales = typed(scale), output = typed(out);
  const unsigned in_row = wb::ceil_div(width, CHUNK), in_block = blockDim.x * items;

  long first = long(blockIdx.x) * in_block;
  do {
    Bits own[MAX_ITEMS], gating[MAX_ITEMS];
    const auto each_chunk = [&](const auto& visit) WB_LAMBDA {
      each_item(items, [&](int i) WB_LAMBDA {
        const wb::u64 chunk = first + i * blockDim.x + threadIdx.x;
        const int column = chunk % in_row * CHUNK;
        visit(i, long(chunk / in_row), column, chunk < chunks ? width - column : 0);
      });
    };
    each_chunk([&](int i, long token, int column, int count) WB_LAMBDA {
      if (i == 0) start.wait(token * stride + column, count, x, out);
      input.fetch(own[i], token * stride + offset + column, count);
      gates.fetch(gating[i], token * stride + column, count);
    });
    each_chunk([&](int i, long token, int column, int count) WB_LAMBDA {
      const auto biased = [&](const Array& array, const Bits& bits, const Array& by, Chunk& values)
                              WB_LAMBDA {
                                array.widen(bits, values);
                                if (!by) return;
                                Chunk added;
                                by.load(added, column, count);
                                each_element([&](int j) WB_LAMBDA { values[j] += added[j]; });
                              };
      Chunk values, other;
      biased(input, own[i], biases, values);
      if (gates) biased(gates, gating[i], gate_biases, other);
      each_element([&](int j) WB_LAMBDA {
        values[j] = activate(function, gates ? other[j] : values[j]) * (gates ? values[j] : 1.f);
      });
      if (scales) {
        scales.load(other, column, count);
        each_element([&](int j) WB_LAMBDA { values[j] = __fdividef(values[j], other[j]); });
      }
      output.store(values, token * width + column, count);
    });
    first += long(gridDim.x) * in_block;
  } while (strides && first < chunks);
}
