import json
from pathlib import Path

import pytest

import workbench as wb
from workbench.experiments import all_experiments
from workbench.models import BUILT_IN

REAL = Path(__file__).resolve().parents[2] / "shared" / "data" / "model-configs"
CONFIG = {"hidden_size": 64, "num_experts": 12, "num_experts_per_tok": 3, "intermediate_size": 32}


@pytest.mark.skipif(not REAL.is_dir(), reason="the real configs are not beside the checkout")
def test_real_configs_equal_the_built_in_shapes():
    paths = sorted(REAL.glob("*.json"))
    shapes = {wb.ModelShape.of(path.stem).name: wb.ModelShape.from_config(path) for path in paths}
    assert shapes == BUILT_IN and len(paths) == 8


def test_a_dense_model_says_so():
    assert wb.ModelShape.from_config({"n_embd": 768, "n_head": 12}).experts == 0
    with pytest.raises(wb.InvalidArgument, match="70b is dense: it has no experts"):
        wb.sweep("moe_exchange", model="meta-llama/Meta-Llama-3.1-70B", backend="cpu")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_a_folder_and_a_dict_agree(tmp_path, encoding):
    nested = {"hidden_size": 1152, "text_config": CONFIG, "vision_config": {"hidden_size": 8}}
    (tmp_path / "config.json").write_text(json.dumps(nested, indent=2), encoding, newline="\r\n")
    shapes = [
        wb.ModelShape.from_config(each) for each in (tmp_path, tmp_path / "config.json", CONFIG)
    ]
    assert shapes == [wb.ModelShape(64, 12, 3, 32)] * 3


def test_fields_are_recognised_under_other_names():
    fields = {
        "d_model": 64,
        "ffn_config": {"moe_num_experts": 12, "moe_top_k": 3, "ffn_hidden_size": 32},
    }
    assert wb.ModelShape.from_config(fields) == wb.ModelShape.from_config(CONFIG)
    v2 = CONFIG | {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
    assert wb.ModelShape.from_config(v2).gate_options()["group_score"] == "max"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not JSON"),
        ("[1]", "JSON object"),
        ("{}", "no hidden size"),
        ('{"hidden_size": "wide"}', "hidden_size"),
        ('{"hidden_size": 8, "num_experts": 4}', "takes 0 for a token"),
        ('{"hidden_size": 8, "num_experts_per_tok": 4}', "has 0 experts"),
    ],
)
def test_bad_configs_name_the_cause(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(wb.InvalidArgument, match=message):
        wb.ModelShape.from_config(tmp_path)


def test_every_experiment_takes_a_model():
    wanted = {"hidden": 2880, "experts": 128, "top_k": 4, "dim": 64, "scoring": "softmax"}
    for record in all_experiments().values():
        (point,) = record.grid({"model": "gpt-oss"})
        assert all(point[name] == size for name, size in wanted.items() if name in point)
    assert all_experiments()["all_reduce"].grid({"model": CONFIG, "hidden": 8})[0]["hidden"] == 8
    with pytest.raises(wb.InvalidArgument, match="deepseek-v3"):
        wb.ModelShape.of("qwen3")
