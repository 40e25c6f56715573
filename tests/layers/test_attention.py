import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench import layers

FP8 = torch.float8_e4m3fn
PAGE, BLOCKS = 4, 24
# Two decodes, a fresh prefill, one that sits out, a prefill after a cached prefix, and a decode.
NEW, CACHED = [1, 1, 6, 0, 3, 1], [9, 0, 0, 2, 5, 4]
TABLE = torch.randperm(BLOCKS, generator=torch.Generator().manual_seed(0)).view(6, 4)


def turned(x, rope, last=False):
    """[tokens, heads, dim] from position 0 on, as a product of complex numbers."""
    if rope is None:
        return x
    x, part = x.clone(), slice(-rope.dim, None) if last else slice(rope.dim)
    frequencies = rope.rope_theta ** (-torch.arange(0, rope.dim, 2).double() / rope.dim)
    angles = torch.outer(torch.arange(len(x)).double(), frequencies)[:, None].to(x.device)
    own = x[..., part]
    a, b = (own[..., 0::2], own[..., 1::2]) if rope.interleaved else own.chunk(2, -1)
    product = torch.complex(a, b) * (1j * angles).exp()
    a[:], b[:] = product.real, product.imag
    return x


def attended(q, k, v, scale, causal=True, slopes=None):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    place = torch.arange(len(q), device=q.device)
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    if slopes is not None:
        scores = scores - slopes[:, None, None] * (place[:, None] - place).abs()
    if causal:
        scores = scores.masked_fill(place > place[:, None], -math.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v), scores.logsumexp(-1).T


def two_steps(device, **options):
    """The batches that fill the cache and that are tested, and how each picks its rows."""
    for new, cached in ((CACHED, [0] * 6), (NEW, CACHED)):
        batch = layers.Batch(new, cached, TABLE, page_size=PAGE, device=device, **options)

        def rows(by_request, new=new, cached=cached, batch=batch):
            parts = [x[old : old + n] for x, n, old in zip(by_request, new, cached, strict=True)]
            return torch.cat(
                [*parts, parts[0].new_zeros(batch.rows - sum(new), *parts[0].shape[1:])]
            )

        yield batch, rows


def requests(randn, *shape, dtype):
    return [randn(new + old, *shape, dtype=dtype) for new, old in zip(NEW, CACHED, strict=True)]


def poisoned(cache):
    for tensor in cache.tensors:
        if tensor.dtype != torch.int8:
            tensor.fill_(math.nan)
    return cache


@pytest.mark.parametrize("stored", [None, torch.int8, FP8], ids=str)
@settings(max_examples=6)
@given(
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    st.sampled_from([(64, 64), (80, 32), (22, 10), (32, 0), (640, 16)]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, 3]),
)
@example(torch.bfloat16, (128, 128), False, True, 3)
@example(torch.float32, (22, 10), True, True, None)
def test_rope_and_the_cache(
    world, randn, assert_near, assert_quantizes, stored, dtype, dims, interleaved, biased, logn
):
    (width, dim), device = dims, world.devices[0]
    rope = layers.Rope(dim, interleaved=interleaved) if dim else None
    cache = layers.KvCache.zeros(BLOCKS, 2, PAGE, width, dtype=stored or dtype, device=device)
    qkv, bias = requests(randn, 7 * width, dtype=dtype), randn(7 * width) if biased else None
    exact = [(x.double() + (bias if biased else 0)).view(-1, 7, width) for x in qkv]
    for x in exact:
        x[:, :5] = turned(x[:, :5], rope)
        if logn:
            lengths = torch.arange(1, len(x) + 1, device=device).double()
            x[:, :3] *= (lengths.log() / math.log(logn)).clamp(min=1)[:, None, None]
    for batch, rows in two_steps(device, pad_rows=5):
        q = layers.rope_write(world, rows(qkv), cache, batch, rope, bias=bias, logn_length=logn)
        assert_near(q[: batch.tokens], rows(exact)[: batch.tokens, :3])
    for part, scales, heads in (
        (cache.keys, cache.key_scales, 3),
        (cache.values, cache.value_scales, 5),
    ):
        expected = torch.zeros(part.shape, dtype=torch.float64, device=device)
        for blocks, x in zip(TABLE, exact, strict=True):
            for position, token in enumerate(x):
                expected[blocks[position // PAGE], :, position % PAGE] = token[heads : heads + 2]
        if stored:
            used = expected.abs().amax(-1) > 0
            assert_quantizes(
                layers.Quantized(part.view(torch.int8)[used].view(stored), scales[used][:, None]),
                expected[used],
            )
            assert not scales[~used].any()
        else:
            assert_near(part, expected)


@pytest.mark.parametrize(
    "parameters",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0},
        {
            "rope_type": "yarn",
            "factor": 4.0,
            "truncate": False,
            "beta_fast": 8.0,
            "attention_factor": 1.3,
        },
        {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.7},
    ],
    ids=lambda parameters: parameters["rope_type"],
)
def test_tables_are_those_of_transformers(transformers, parameters):
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    parameters = {"rope_theta": 5000.0, **parameters}
    if parameters["rope_type"] in ("llama3", "yarn"):
        parameters["original_max_position_embeddings"] = 128
    config = transformers.LlamaConfig(
        head_dim=64, max_position_embeddings=512, rope_parameters=parameters
    )
    cos, sin = LlamaRotaryEmbedding(config)(torch.zeros(1), torch.arange(512)[None])
    table = layers.Rope.from_parameters(64, config.rope_parameters).table(512, torch.device("cpu"))
    torch.testing.assert_close(
        table, torch.cat([cos[0, :, :32], sin[0, :, :32]], 1), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("with_stats", [False, True])
@pytest.mark.parametrize(
    ("dtype", "stored", "tolerance", "options"),
    [
        (torch.float32, None, 1e-5, {}),
        (torch.float32, None, 1e-5, {"scale": 0.1, "alibi_slopes": [0.5, 0.25, 0.1, 0.05]}),
        (torch.float32, None, 1e-5, {"causal": False}),
        (torch.bfloat16, None, 3e-2, {}),
        (torch.float16, torch.int8, 3e-2, {}),
        (torch.bfloat16, FP8, 0.2, {"alibi_slopes": [0.5, 0.25, 0.1, 0.05]}),
    ],
)
def test_attention_of_a_mixed_batch(world, randn, dtype, stored, tolerance, options, with_stats):
    device, rope = world.devices[0], layers.Rope(32)
    cache = poisoned(
        layers.KvCache.zeros(BLOCKS, 2, PAGE, 32, dtype=stored or dtype, device=device)
    )
    qkv = requests(randn, 8 * 32, dtype=dtype)
    for batch, rows in two_steps(device, pad_rows=5):
        q = layers.rope_write(world, rows(qkv), cache, batch, rope)
    slopes = (
        torch.tensor(options["alibi_slopes"], device=device) if "alibi_slopes" in options else None
    )
    got = layers.attention(
        q, cache, batch, **{**options, "alibi_slopes": slopes}, return_stats=with_stats
    )
    exact = [
        attended(
            *(turned(x[:, heads], rope) for heads in (slice(4), slice(4, 6))),
            x[:, 6:],
            options.get("scale", 32**-0.5),
            options.get("causal", True),
            slopes,
        )
        for x in (each.double().view(-1, 8, 32) for each in qkv)
    ]
    out, lse = (rows(part) for part in zip(*exact, strict=True))
    assert ((got.out if with_stats else got) - out).abs().max() < tolerance
    if with_stats:
        ours = got.stats[..., 0] + got.stats[..., 1].log()
        assert (ours - lse)[: batch.tokens].abs().max() < tolerance


def test_shards_of_the_cache_merge_to_the_whole(backend, randn):
    with wb.World(3, backend=backend) as world:
        device, qkv = world.devices[0], requests(randn, 5 * 16, dtype=torch.float16)
        shape = {"dtype": torch.float16, "device": device}
        caches = [poisoned(layers.KvCache.zeros(BLOCKS, 1, PAGE, 16, **shape)) for _ in range(3)]
        for step in zip(*(two_steps(device, shard=(rank, 3)) for rank in range(3)), strict=True):
            batches, rows = [batch for batch, _ in step], step[0][1]
            q = layers.rope_write(world, [rows(qkv)] * 3, caches, batches)
        parts = [
            layers.attention(*each, return_stats=True)
            for each in zip(q, caches, batches, strict=True)
        ]
        merged = wb.helix_reduce(world, *map(list, zip(*parts, strict=True)))
    heads = [x.double().view(-1, 5, 16).split([3, 1, 1], 1) for x in qkv]
    expected = rows([attended(*each, 0.25)[0] for each in heads])
    assert (torch.stack(merged, 1) - expected).abs().max() < 4e-3
    assert parts[2].stats[1].tolist() == [[-math.inf, 0]] * 3


@pytest.mark.parametrize("form", ["auto", "expanded", "absorbed"])
@pytest.mark.parametrize(("stored", "tolerance"), [(torch.float32, 2e-5), (torch.int8, 0.06)])
def test_latent_attention(world, randn, form, stored, tolerance):
    device, rope = world.devices[0], layers.Rope(8, interleaved=True)
    cache = layers.KvCache.zeros(BLOCKS, 1, PAGE, 40, dtype=stored, device=device, values=False)
    q, kv = requests(randn, 3, 24, dtype=torch.float32), requests(randn, 56, dtype=torch.float32)
    kv_up = randn(3, 16 + 12, 32) / 6
    for batch, rows in two_steps(device):
        ours = layers.mla_rope_write(world, rows(q), rows(kv), cache, batch, rope, kv_offset=16)
    expected = []
    for queries, row in zip(q, kv, strict=True):
        up = torch.einsum("tl,hdl->thd", row[:, 16:48].double(), kv_up.double())
        keys = torch.cat([up[..., :16], row[:, None, 48:].expand(-1, 3, -1)], -1)
        pair = (turned(each.double(), rope, last=True) for each in (queries, keys))
        expected.append(attended(*pair, up[..., 16:], 0.3)[0])
    for with_stats in (False, True):
        got = layers.mla_attention(
            ours, cache, batch, kv_up, scale=0.3, form=form, return_stats=with_stats
        )
        assert ((got.out if with_stats else got) - rows(expected)).abs().max() < tolerance


def test_a_batch_is_updated_in_place():
    def make(cached, length=16):
        return layers.Batch([1, 1], cached, TABLE[:2], page_size=PAGE, max_length=length)

    batch = make([0, 2])
    slots = batch.slots
    batch.copy_(make([5, 15]))
    assert slots.tolist() == [TABLE[0, 1] * PAGE + 1, TABLE[1, 3] * PAGE + 3]
    with pytest.raises(wb.InvalidArgument, match="max_length"):
        batch.copy_(make([0, 2], 12))


@pytest.mark.parametrize("change", [{"page_size": 2 * PAGE}, {"shard": (1, 2)}])
def test_a_batch_does_not_become_one_of_another_cache(change):
    """Their tensors have the same shapes, but their slots mean something else."""
    settings = {"page_size": PAGE, "shard": (0, 2), "max_length": 16}
    batch = layers.Batch([1], [9], TABLE[:1], **settings)
    with pytest.raises(wb.InvalidArgument, match="page_size or their shard"):
        batch.copy_(layers.Batch([1], [9], TABLE[:1], **settings | change))


def test_refusals():
    cache = layers.KvCache.zeros(2, 1, PAGE, 8, dtype=torch.float32)
    for arguments, words in [
        (([5], [0], [[0]]), "must list 2 blocks"),
        (([1, 1], [0, 0], [[0], [0]]), "one slot"),
        (([1], [0], [[-1]]), "A block"),
        (([0], [3], [[0]]), "at least one"),
        (([1], [0, 0], [[0]]), "cached"),
    ]:
        with pytest.raises(wb.InvalidArgument, match=words):
            layers.Batch(*arguments, page_size=PAGE)
    batch, beyond = (layers.Batch([1], [0], [[block]], page_size=PAGE) for block in (1, 2))
    with wb.World(1, backend="cpu") as world:
        for qkv, requests, rope in (
            (24, beyond, None),
            (20, batch, None),
            (24, batch, layers.Rope(16)),
        ):
            with pytest.raises(wb.InvalidArgument):
                layers.rope_write(world, torch.zeros(1, qkv), cache, requests, rope)
    with pytest.raises(wb.InvalidArgument, match="key_scales"):
        layers.KvCache(cache.keys.to(torch.int8))
    with pytest.raises(wb.Unimplemented, match="sliding_window"):
        layers.attention(torch.zeros(1, 1, 8), cache, batch, sliding_window=4)
    for parameters in ({"rope_type": "dynamic"}, {"factor": 2.0}, {"mrope_section": [1]}):
        with pytest.raises(wb.Unimplemented):
            layers.Rope.from_parameters(8, parameters)
