"""What users hand to the calls that run on torch's kernels."""

import pytest
import torch
from torch.nn import Parameter

import workbench as wb
from workbench import layers


def test_a_modules_parameters_will_do_and_nothing_gets_a_gradient():
    module, x, out = torch.nn.Linear(8, 4), torch.randn(3, 8), torch.empty(3, 4)
    assert layers.linear(x, module.weight, module.bias, out=out) is out
    torch.testing.assert_close(out, module(x))
    adapter = layers.Adapter(Parameter(torch.randn(2, 8)), Parameter(torch.randn(4, 2)))
    q, batch = Parameter(torch.randn(1, 2, 8)), layers.Batch([1], [0], [[0]], page_size=4)
    cache, latent = (
        layers.KvCache.zeros(1, 1, 4, 8, dtype=torch.float32, values=values)
        for values in (True, False)
    )
    results = [
        out,
        layers.gemm(x, module.weight, transpose_b=True),
        layers.linear(x, module.weight, lora=layers.Lora([adapter], [3])),
        layers.embedding(torch.tensor([1]), module.weight),
        layers.attention(q, cache, batch),
        layers.mla_attention(q, latent, batch, torch.randn(2, 8, 4)),
        layers.sample(module(x)).log_probs,
        layers.beam_step(q, torch.zeros(1, 2)).cumulative_log_probs,
    ]
    assert [each.requires_grad for each in results] == [False] * len(results)


@pytest.mark.parametrize("device", ["gpu", -1, 0.5])
def test_a_device_that_is_not_there_is_named(device):
    for call in (
        lambda: layers.attention_mask([1], device=device),
        lambda: layers.KvCache.zeros(1, 1, 1, 8, device=device),
        lambda: layers.Batch([1], [0], [[0]], page_size=4, device=device),
    ):
        with pytest.raises(wb.InvalidArgument, match=f"device={device!r}"):
            call()


def test_sizes_that_no_memory_holds_are_refused(backend):
    with pytest.raises(wb.ResourceExhausted, match="No memory for a cache"):
        layers.KvCache.zeros(1 << 30, 1 << 10, 1, 1 << 10, device=backend)
    with pytest.raises(wb.InvalidArgument, match="longest request"):
        layers.attention_mask([1], [1 << 24])


def test_a_cache_shares_any_dlpack_array():
    keys = torch.zeros(1, 1, 4, 8)
    cache = layers.KvCache(keys.numpy(), keys.clone().numpy())
    assert cache.keys.data_ptr() == keys.data_ptr() and len(cache.tensors) == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda: layers.KvCache(torch.zeros(1, 1, 4, 8), True),
        lambda: layers.Rope.from_parameters(8, None),
        lambda: layers.Rope.from_parameters(None, {}),
        lambda: layers.embedding(torch.tensor([0]), torch.ones(1, 8), features=None),
        lambda: layers.embedding(torch.tensor([0]), torch.ones(1, 8, dtype=torch.int8), scale=0.5),
    ],
)
def test_another_kind_of_argument_gets_an_error_of_ours(call):
    with pytest.raises((wb.InvalidArgument, wb.Unimplemented)):
        call()
