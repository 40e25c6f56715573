import json
import pickle

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb

COUNTS = [[0, 0, 0, 0, 0], [90, 1320, 40, 61, 7], [20, 107, 10400, 64, 19]]
LOADS = torch.tensor(COUNTS, dtype=torch.float64)


def table(separator=",", rows=COUNTS, end="\n"):
    return "".join(separator.join(map(str, row)) + end for row in rows)


def read(folder, content, name="loads.csv"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return wb.balance.read_loads(path)


TABLES = {
    "clean": table(),
    "semicolons": table(";"),
    "tabs": table("\t"),
    "bars": table(" | "),
    "spaces": table("   "),
    "padded": table(" , "),
    "bom": "\ufeff" + table(),
    "utf-16": table("\t").encode("utf-16"),
    "windows": table(end="\r\n"),
    "old mac": table(end="\r"),
    "empty rows": "\n" + table(end="\n\n,,,,\n"),
    "trailing separator": table(end=",\n"),
    "indented": table(rows=[["", *row] for row in COUNTS]),
    "title": "Expert loads; run 7, May\n" + table(),
    "padded title": "Expert loads,,,,\n,,,,\n" + table(),
    "title with a number": "Steps,1000\n" + table(),
    "title with a number, spaced": "Run 7\n" + table(" "),
    "title with a word for each column": "Loads of layer and expert\n" + table(" "),
    "title with one fewer": "Loads of each layer\n" + table(" "),
    "footnote": table() + "\nExported on Monday\n",
    "comment": "# 1,2,3\n" + table(),
    "excel's hint": "sep=;\n" + table(";"),
    "header": "e0,e1,e2,e3,e4\n" + table(),
    "units": "layer,e0,e1,e2,e3,e4\nid,n,n,n,n,n\n"
    + table(rows=[[i, *row] for i, row in enumerate(COUNTS)]),
    "columns in another order, and a note": "e4,e3,e2,e1,e0,note,Layer\n"
    + table(rows=[[*row[::-1], "ok", i] for i, row in enumerate(COUNTS)]),
    "pandas": pd.DataFrame(COUNTS).to_csv(),
    "printed by pandas": pd.DataFrame(COUNTS, columns=list("abcde")).to_string(),
    "layers that start late": "Layer;0;1;2;3;4\n2;20;107;10400;64;19\n1;90;1320;40;61;7\n",
    "labels": table(rows=[[f"layer {i}", *row] for i, row in enumerate(COUNTS)]),
    "totals": "a,b,c,d,e,Total\n" + table(rows=[[*r, sum(r)] for r in COUNTS]) + "Total,1,2,3,4,5",
    "quoted": table(rows=[[f'"{count}"' for count in row] for row in COUNTS]),
    "decimal commas": table(";", [[f"{count},0" for count in row] for row in COUNTS]),
    "thousands": table(rows=[[f'"{count:,.1f}"' for count in row] for row in COUNTS]),
    "numpy": table(" ", [[f"{count:.18e}" for count in row] for row in COUNTS]),
}


@pytest.mark.parametrize("form", TABLES)
@pytest.mark.filterwarnings("error")
def test_a_table_as_users_save_it_reads_like_a_clean_one(tmp_path, form):
    assert torch.equal(read(tmp_path, TABLES[form], "LOADS.CSV"), LOADS)


def test_numbers_that_may_be_labels_are_never_guessed_at_silently(tmp_path):
    with pytest.warns(UserWarning, match="header of expert numbers"):
        assert torch.equal(read(tmp_path, pd.DataFrame(COUNTS).to_csv(index=False)), LOADS)
    with pytest.warns(UserWarning, match="first column"):
        assert read(tmp_path, "3,9,9\n4,9,9\n5,9,9\n6,9,9\n").shape == (4, 3)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        ("a,b\nc,d\n", "no line is a row of numbers"),
        ("5,2,3\n4,5\n", "ragged: line 2 has 2 values, and line 1 has 3"),
        ("5,2\n4,5,9,9\n", "ragged: line 2 has 4"),
        ("5,2,3\n4,-5,6\n", "line 2, column 2: the count is negative"),
        ("5,2,3\n4,(5),6\n", "negative"),
        ("NaN,NaN,NaN\n4,5,6\n", "line 1, column 1: the count is NaN"),
        ("5,inf,3\n", "infinite"),
        ("5,x,3\n4,5,6\n", "line 1, column 2: 'x' is not a number"),
        ("x,2,3\n4,5,6\n", "line 1, column 1: 'x' is not a number"),
        ("5,x,x\n4,5,6\n", "line 1, column 2: 'x' is not a number"),
        ("5,2,3\n4,#N/A,#N/A\n", "line 2, column 2"),
        ("#N/A,2,3\n4,5,6\n", "line 1, column 1"),
        ("5,,3\n4,5,6\n", "the cell is empty"),
        ('5,"1,234",3\n', "thousands separator"),
        ("5;1.234;3\n", "thousands separator"),
        ("expert,layer_0,layer_1\n0,5,7\n", "a column for each layer"),
        ("layer,e0,e1,e2\n0,5,7,\n", "header has 4 columns"),
        ("layer,expert,count\n0,0,5\n0,1,7\n", "repeats layer 0"),
    ],
)
def test_a_bad_table_gets_its_cause(tmp_path, content, cause):
    with pytest.raises(wb.InvalidArgument, match=cause):
        read(tmp_path, content)


@given(st.text('0123456789,;.-e" \n\tlayr#', max_size=60))
@pytest.mark.filterwarnings("ignore")
def test_any_text_gives_loads_or_our_error(tmp_path_factory, text):
    try:
        loads = read(tmp_path_factory.getbasetemp(), text)
    except wb.InvalidArgument as error:
        assert "loads.csv" in str(error)
    else:
        assert loads.ndim == 2 and (loads >= 0).all()


def test_sglang_files_and_arrays_are_summed_over_steps(tmp_path):
    steps = torch.stack([LOADS - LOADS // 3, LOADS // 3]).int()
    torch.save({"rank": 0, "logical_count": steps, "average": None}, tmp_path / "a.pt")
    np.save(tmp_path / "a.npy", steps.numpy())
    (tmp_path / "a.json").write_text("\ufeff" + json.dumps({"logical_count": COUNTS}))
    assert torch.equal(wb.balance.read_workloads(tmp_path), LOADS.expand(3, -1, -1))
    (tmp_path / "b.csv").write_text("5,9\n")
    with pytest.raises(wb.InvalidArgument, match=r"b.csv has \[1, 2\] layers and experts"):
        wb.balance.read_workloads(tmp_path)


def test_tensorrt_llm_folder_is_summed_over_ranks_and_iterations(tmp_path):
    for rank in range(2):
        records = {f"{i}_{layer}": LOADS[layer].long() for i in (50, 51) for layer in (1, 2)}
        safetensors.torch.save_file(records, tmp_path / f"rank{rank}.safetensors")
    with pytest.raises(wb.InvalidArgument, match=r"no meta_info\.json"):
        wb.balance.read_loads(tmp_path)
    (tmp_path / "meta_info.json").write_text('{"num_experts": 5, "num_experts_per_token": 2}')
    assert torch.equal(wb.balance.read_workloads(tmp_path), 4 * LOADS[None])
    (tmp_path / "rank1.safetensors").write_bytes(b"cut short")
    with pytest.raises(wb.InvalidArgument, match=r"rank1\.safetensors is damaged"):
        wb.balance.read_loads(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", '{"logical_count": [[1, 2], [3]]}', r"ragged: \[1\] has 1 entries"),
        ("a.json", '{"logical_count": [[[1], [2]], [[3], []]]}', r"ragged: \[1\]\[1\] has 0"),
        ("a.json", '{"logical_count": [[1, NaN]]}', "layer 0, expert 1 is NaN"),
        ("a.json", '{"logical_count": [[[1, -1]], [[1, 5]]]}', "part 0 is negative"),
        ("a.json", '{"logical_count": [[1, null]]}', "only real numbers"),
        ("a.json", '{"logical_count": []}', "at least one of each"),
        ("a.json", '{"records": 1}', "no \"logical_count\". Its keys: 'records'"),
        ("a.json", '{"logical_count": [[1,', "not JSON"),
        ("a.npy", "text", "not a .npy array"),
        ("a.xlsx", "", "does not end in"),
    ],
)
def test_a_bad_file_gets_its_cause(tmp_path, name, content, cause):
    with pytest.raises(wb.InvalidArgument, match=cause):
        read(tmp_path, content, name)


def test_a_pickle_is_never_run(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    with pytest.raises(wb.InvalidArgument, match="never unpickled"):
        read(tmp_path, pickle.dumps({"logical_count": Touches()}, protocol=2), "a.pt")
    assert not (tmp_path / "touched").exists()
