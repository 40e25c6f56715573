"""Checkpoints that transformers saves, and FP8 ones as it reads them."""

import json
import re
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file, save_file

import workbench as wb
from workbench.formats.shards import Shards
from workbench.moe import checkpoint

SIZES = {
    "hidden_size": 256,
    "moe_intermediate_size": 128,
    "intermediate_size": 128,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 8,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
OF_TYPE = {
    "deepseek_v3": GROUPED | {"q_lora_rank": 8, "kv_lora_rank": 8},
    "glm4_moe": GROUPED,
    "qwen2_moe": {"num_experts": 8, "shared_expert_intermediate_size": 64},
    "qwen3_moe": {"num_experts": 8},
    "mixtral": {"num_local_experts": 8},
    "minimax_m2": {"num_local_experts": 8},
}
UP = "model.layers.1.mlp.experts.5.up_proj.weight"


@pytest.fixture
def transformers(need):
    need(find_spec("transformers"), "transformers")
    import transformers

    return transformers


@pytest.fixture
def saved(transformers, tmp_path):
    """Saves a small model into tmp_path, and gives the MoE block of its layer 1."""

    def save(kind, changes=None, **options):
        config = transformers.AutoConfig.for_model(kind, **SIZES | OF_TYPE[kind] | (changes or {}))
        model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
        generator = torch.Generator().manual_seed(0)
        for tensor in model.model.layers[1].mlp.state_dict().values():
            tensor.normal_(0, 0.1, generator=generator)
        model.save_pretrained(tmp_path, **options)
        return model.model.layers[1].mlp.eval()

    return save


def edit(path, change):
    is_json = path.suffix == ".json"
    change(content := json.loads(path.read_text()) if is_json else load_file(path))
    path.write_text(json.dumps(content)) if is_json else save_file(content, path)


def assert_matches(world, layer, block):
    x = torch.randn(world.size, 4, 256, generator=torch.Generator().manual_seed(1))
    got = layer([own.to(device) for own, device in zip(x, world.devices, strict=True)])
    torch.testing.assert_close(torch.stack(got).cpu(), block(x.clone()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", checkpoint.TYPES)
def test_a_layer_from_shards_computes_what_the_models_block_does(kind, saved, tmp_path, backend):
    block = saved(kind.replace("kimi_k2", "deepseek_v3"), max_shard_size="1MB")
    edit(tmp_path / "config.json", lambda config: config.update(model_type=kind))
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    with wb.World(2, backend=backend) as world:
        assert_matches(world, wb.moe.Layer.from_checkpoint(world, tmp_path, layer=1), block)


def quantize_in_blocks(folder):
    """Into DeepSeek-V3's layout, which Qwen3's FP8 checkpoints share."""

    def narrow(tensors):
        for name in [each for each in tensors if re.search(r"experts\..*proj", each)]:
            rows, columns = tensors[name].shape
            tensors[name][:128, :128] *= 3  # so that a block cannot do with its neighbour's scale
            padded = torch.nn.functional.pad(tensors[name], (0, -columns % 128, 0, -rows % 128))
            blocks = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            values = (blocks / scales).view(padded.shape)[:rows, :columns]
            tensors[name] = values.to(torch.float8_e4m3fn).contiguous()
            tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()

    edit(folder / "model.safetensors", narrow)
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
    edit(folder / "config.json", lambda config: config.update(quantization_config=fp8))


def widened_by_transformers(transformers, folder):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    def widen(tensors):
        for name in [each for each in tensors if f"{each}_scale_inv" in tensors]:
            scales = tensors.pop(f"{name}_scale_inv")
            tensors[name] = Fp8Dequantize(None)._dequantize_one(tensors[name], scales)

    edit(folder / "model.safetensors", widen)
    edit(folder / "config.json", lambda config: config.pop("quantization_config"))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    return model.model.layers[1].mlp


def assert_fp8_matches(world, layer, block):
    assert layer.dtype == torch.bfloat16 and layer.experts[0].has_fp8
    x = torch.randn(world.size, 4, 256, generator=torch.Generator().manual_seed(1)).bfloat16()
    got = layer([own.to(device) for own, device in zip(x, world.devices, strict=True)])
    right = block(x.float())
    assert ((torch.stack(got).cpu() - right).norm(dim=2) < 0.008 * right.norm(dim=2)).all()


@pytest.mark.parametrize("kind", ["deepseek_v3", "qwen3_moe"])
def test_an_fp8_checkpoint_stays_in_fp8(kind, saved, transformers, tmp_path, backend):
    saved(kind)
    quantize_in_blocks(tmp_path)
    with wb.World(2, backend=backend) as world:
        layer = wb.moe.Layer.from_checkpoint(world, tmp_path, layer=1)
        with pytest.warns(UserWarning, match="widened to torch.float32.*4 times"):
            wide = wb.moe.Layer.from_checkpoint(world, tmp_path, layer=1, dtype=torch.float32)
        block = widened_by_transformers(transformers, tmp_path)
        assert_fp8_matches(world, layer, block)
        assert_matches(world, wide, block)


@pytest.mark.parametrize("kind", ["deepseek_v3", "qwen3_moe"])
def test_an_fp8_block_of_transformers_stays_in_fp8(kind, saved, transformers, tmp_path):
    """transformers loads such a model only onto a GPU, so the block is put together here."""
    from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear

    block, config = saved(kind), transformers.AutoConfig.from_pretrained(tmp_path)
    quantize_in_blocks(tmp_path)
    _, stored = checkpoint.read_layer(tmp_path, 1, None)
    block.experts = FP8Experts(config, (128, 128))
    state = {}
    for name in ("gate_up", "down"):
        state[f"experts.{name}_proj"] = getattr(stored, name)[:]
        state[f"experts.{name}_proj_scale_inv"] = getattr(stored, f"{name}_scales")[:]
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        if "1.mlp.shared_experts" in name:
            state[name.partition("mlp.")[2]] = tensor.clone()
            if name.endswith("weight"):
                linear = FP8Linear(*tensor.shape[::-1], (128, 128))
                setattr(block.shared_experts, name.split(".")[-2], linear)
    assert not block.load_state_dict(state, strict=False).unexpected_keys
    with wb.World(2, backend="cpu") as world:
        layer = wb.moe.Layer.from_transformers(world, block, config)
        assert_fp8_matches(world, layer, widened_by_transformers(transformers, tmp_path))


def test_the_last_fp8_block_may_be_short(saved, tmp_path):
    saved("qwen3_moe", {"moe_intermediate_size": 136})
    before = load_file(tmp_path / "model.safetensors")[UP].clone()
    before[:128, :128] *= 3
    quantize_in_blocks(tmp_path)
    with pytest.warns(UserWarning, match="width of 136 is not in whole blocks"):
        _, weights = checkpoint.read_layer(tmp_path, 1, torch.float32)
    torch.testing.assert_close(weights.gate_up[5:6][0, 136:], before, rtol=2**-4, atol=1e-5)


def test_each_expert_is_read_once_and_only_when_its_rank_asks(saved, tmp_path, monkeypatch):
    saved("qwen3_moe")
    read, real = [], Shards.read
    monkeypatch.setattr(Shards, "read", lambda *given: (read.append(given[1]), real(*given))[1])
    _, weights = checkpoint.read_layer(tmp_path, 1, None)
    assert weights.down[6:8].shape == (2, 256, 128)
    assert re.findall(r"experts\.(\d)", " ".join(read)) == ["6", "7"]
    read.clear()
    with wb.World(3, backend="cpu") as world:
        wb.moe.Layer.from_checkpoint(world, tmp_path, layer=1)
    assert len(read) == len(set(read)) == 1 + 3 * 8


def test_a_balancer_takes_a_checkpoints_experts(saved, tmp_path):
    block = saved("deepseek_v3")
    with wb.World(2, backend="cpu") as world:
        balancer = wb.balance.Balancer(world, slots_per_rank=5)
        layer = wb.moe.Layer.from_checkpoint(world, tmp_path, layer=1, balancer=balancer)
        assert_matches(world, layer, block)


FAULTS = {
    f"lacks {UP}\\.": ("model.safetensors", lambda all: all.pop(UP)),
    rf"{UP} in .* has shape \[4, 4\], and the config asks for \[128, 256\]": (
        "model.safetensors",
        lambda all: all.update({UP: torch.ones(4, 4)}),
    ),
    f"lacks {UP}_scale_inv": (
        "model.safetensors",
        lambda all: all.update({UP: all[UP].to(torch.float8_e4m3fn)}),
    ),
    f"{UP} is torch.int8": ("model.safetensors", lambda all: all.update({UP: all[UP].char()})),
    f"no use for {UP}_bias": (
        "model.safetensors",
        lambda all: all.update({f"{UP}_bias": torch.ones(1)}),
    ),
    "no use for .*experts.4": (
        "config.json",
        lambda config: config.update(n_routed_experts=4, n_group=2),
    ),
    "'olmoe' are not read": ("config.json", lambda config: config.update(model_type="olmoe")),
    "quant_method 'awq'": (
        "config.json",
        lambda config: config.update(quantization_config={"quant_method": "awq"}),
    ),
}


@pytest.mark.filterwarnings("ignore:In the config")
@pytest.mark.parametrize("message", FAULTS)
def test_what_is_wrong_with_a_checkpoint_is_named(message, saved, tmp_path):
    saved("deepseek_v3")
    edit(tmp_path / FAULTS[message][0], FAULTS[message][1])
    with wb.World(2, backend="cpu") as world:
        with pytest.raises((wb.InvalidArgument, wb.Unimplemented), match=message):
            wb.moe.Layer.from_checkpoint(world, tmp_path, layer=1)


def test_a_dense_layer_and_a_half_downloaded_folder_are_named(saved, tmp_path):
    saved("deepseek_v3", max_shard_size="1MB")
    index = tmp_path / "model.safetensors.index.json"
    shard = tmp_path / json.loads(index.read_text())["weight_map"][UP]
    with wb.World(2, backend="cpu") as world:
        for damage, layer, message in (
            (lambda: None, 0, "Layer 0 has no tensor.* from 1 to 1"),
            (lambda: shard.write_text("version https://git-lfs"), 1, f"{shard.name}.*whole"),
            (shard.unlink, 1, f"{shard.name}.*whole"),
            (lambda: index.write_text("[]"), 1, "weight_map"),
            (index.unlink, 1, "Only safetensors"),
        ):
            damage()
            with pytest.raises(wb.InvalidArgument, match=message):
                wb.moe.Layer.from_checkpoint(world, tmp_path, layer=layer)
