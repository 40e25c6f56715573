// The activation functions.
#pragma once
#include "device/approximate.cuh"

enum Function { IDENTITY, RELU, GELU, GELU_TANH, SILU, SIGMOID, RELU2 };

WB_VERB float sigmoid(float x) { return wb::fast_reciprocal(1.f + wb::fast_exp(-x)); }

WB_VERB float activate(int function, float x) {
  if (function == RELU) return x < 0.f ? 0.f : x;
  if (function == RELU2) return x < 0.f ? 0.f : x * x;
  if (function == GELU) return 0.5f * x * (1.f + erff(x * 0.7071067811865476f));
  // (1 + tanh(u)) / 2 is the sigmoid of 2u.
  if (function == GELU_TANH)
    return x * sigmoid(x * (1.5957691216057308f + 0.0713548162726f * x * x));
  if (function == SILU) return x * sigmoid(x);
  return function == SIGMOID ? sigmoid(x) : x;
}
