import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb


def noise(device, *shape, dtype=torch.uint8, seed=0, skew=0):
    """Random bits, `skew` elements away from an aligned address, led by the smallest int32."""
    count = torch.Size(shape).numel() + skew
    generator = torch.Generator(device).manual_seed(seed)
    raw = torch.randint(
        256, (count * dtype.itemsize + 8,), generator=generator, device=device, dtype=torch.uint8
    )
    raw[:8] = torch.tensor([0, 0, 0, 128, 0, 0, 0, 0], dtype=torch.uint8)
    return raw[: count * dtype.itemsize].view(dtype)[skew:].view(shape)


@pytest.mark.parametrize(
    ("name", "least"),
    [
        ("all_reduce", 1.5),
        ("broadcast", 1),
        ("reduce_scatter", 0.75),
        ("all_gather", 0.75),
        ("all_to_all", 0.75),
    ],
)
def test_the_busiest_rank_sends_little_more_of_a_large_message_than_it_must(name, least):
    table = wb.sweep(name, backend="cpu", ranks=4, bytes=4 << 20, contenders=["workbench"])
    assert table.correct[0] and least <= table.wire_bytes[0] / table["bytes"][0] <= 1.1 * least


def inputs(world, *shape, **options):
    return [noise(d, *shape, seed=rank, **options) for rank, d in enumerate(world.devices)]


def assert_same_bytes(got, expected):
    assert [(each.shape, each.dtype) for each in got] == [(e.shape, e.dtype) for e in expected]
    for ours, right in zip(got, expected, strict=True):
        assert torch.equal(ours.view(-1).view(torch.uint8), right.view(-1).view(torch.uint8))


def exchanged(x, splits):
    return [
        torch.cat([own.split(s)[rank] for own, s in zip(x, splits, strict=True)])
        for rank in range(len(x))
    ]


def check_all_three(world, rows, width, dtype=torch.uint8, skew=0, registered=False):
    ranks = world.size
    x = inputs(world, ranks * rows, width, dtype=dtype, skew=skew)

    def out(count):
        if registered:
            return world.empty((count, width), dtype)
        return inputs(world, count, width, dtype=dtype, skew=skew)

    own = [each[:rows] for each in x]
    assert_same_bytes(wb.all_gather(world, own, out=out(ranks * rows)), [torch.cat(own)] * ranks)
    assert_same_bytes(
        wb.all_to_all(world, x, out=out(ranks * rows)), exchanged(x, [rows or [0] * ranks] * ranks)
    )
    copies = [target.copy_(source) for target, source in zip(out(ranks * rows), x, strict=True)]
    assert_same_bytes(wb.broadcast(world, copies, root=ranks // 2), [x[ranks // 2]] * ranks)
    whole = out(ranks * rows)
    slices = [each[r * rows : (r + 1) * rows].copy_(own[r]) for r, each in enumerate(whole)]
    assert_same_bytes(wb.all_gather(world, slices, out=whole), [torch.cat(own)] * ranks)
    world.synchronize()


@pytest.mark.parametrize(
    ("ranks", "rows", "width", "dtype", "skew", "registered"),
    [
        (1, 3, 5000, torch.uint8, 0, False),
        (1, 4, 8192, torch.int32, 0, True),
        (2, 0, 8, torch.float32, 0, False),
        (2, 9, 8192, torch.int32, 0, True),
        (3, 1, 7, torch.uint8, 3, False),
        (3, 5, 20_011, torch.uint8, 1, False),
        (4, 2, 3, torch.int32, 0, False),
        (4, 33, 4100, torch.int32, 0, True),
        (6, 3, 3001, torch.bfloat16, 1, False),
        (6, 2, 2056, torch.complex64, 0, True),
        (8, 1, 16, torch.float64, 0, True),
        (64, 1, 9, torch.int32, 0, False),
    ],
)
def test_data_moves_bit_for_bit(backend, ranks, rows, width, dtype, skew, registered):
    with wb.World(ranks, backend=backend, seed=width) as world:
        check_all_three(world, rows, width, dtype, skew, registered)


@pytest.mark.gpu
@pytest.mark.parametrize("registered", [False, True])
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_large_messages(ranks, registered):
    with wb.World(ranks) as world:
        check_all_three(world, 777, 7168, torch.bfloat16, registered=registered)


@given(data=st.data(), ranks=st.integers(1, 6), width=st.sampled_from([1, 3, 16, 2049, 9000]))
def test_uneven_splits(backend, data, ranks, width):
    counts = st.lists(st.sampled_from([0, 0, 1, 2, 7]), min_size=ranks, max_size=ranks)
    splits = data.draw(st.lists(counts, min_size=ranks, max_size=ranks))
    with wb.World(ranks, backend=backend, seed=width) as world:
        x = [noise(d, sum(splits[rank]), width, seed=rank) for rank, d in enumerate(world.devices)]
        assert_same_bytes(wb.all_to_all(world, x, input_splits=splits), exchanged(x, splits))


@pytest.mark.parametrize("width", [3, 5000])
def test_several_tensors_travel_in_one_launch(backend, width):
    with wb.World(3, backend=backend) as world:
        columns = [
            inputs(world, 6, width, dtype=torch.float16),
            inputs(world, 6, dtype=torch.int64),
            inputs(world, 6, 0),
            inputs(world, 6, 5),
        ]
        x, splits = list(zip(*columns, strict=True)), [[1, 5, 0], [2, 2, 2], [0, 0, 6]]
        gathered, even = wb.all_gather(world, x), wb.all_to_all(world, x)
        uneven = wb.all_to_all(world, x, input_splits=splits)
        copies = wb.broadcast(world, [tuple(t.clone() for t in own) for own in x], root=2)
        for place, column in enumerate(columns):
            assert_same_bytes([own[place] for own in gathered], [torch.cat(column)] * 3)
            assert_same_bytes([own[place] for own in even], exchanged(column, [2] * 3))
            assert_same_bytes([own[place] for own in uneven], exchanged(column, splits))
            assert_same_bytes([own[place] for own in copies], [column[2]] * 3)
        assert world.header.local[0].view(torch.int64)[0] >> 20 == 4


def test_registered_outputs_skip_staging():
    with wb.World(4, backend="cpu") as world:
        out = [each[16:] for each in world.empty(16 + 4 * 8192, torch.uint8)]
        wb.all_gather(world, inputs(world, 8192), out=out)
        assert world.workspace_bytes == world.header.nbytes
        world.traffic.clear()
        wb.broadcast(world, out)
        assert world.traffic.bytes[0].sum() < 1.1 * out[0].nbytes  # the root sends it once


@pytest.mark.gpu
def test_a_gibibyte_needs_no_more_than_256_mib_of_staging():
    with wb.World(2) as world:
        x = [torch.full((1 << 28,), rank + 1.0, device=d) for rank, d in enumerate(world.devices)]
        for algorithm in ("auto", "oneshot", "twoshot"):
            assert (wb.all_reduce(world, x, algorithm=algorithm)[1] == 3).all()
        assert (wb.reduce_scatter(world, x, op="max")[0] == 2).all()
        assert wb.all_gather(world, x)[0].mean() == wb.all_to_all(world, x)[1].mean() == 1.5
        assert (wb.broadcast(world, x, root=1)[0] == 2).all()
        assert world.workspace_bytes <= 256 << 20


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w, x: wb.broadcast(w, x, root=2), "root must be a whole number from 0 to 1"),
        (lambda w, x: wb.broadcast(w, [x[0], x[0]]), "overlaps"),
        (lambda w, x: wb.all_gather(w, [x[0], x[1][:1]]), r"x\[1\] has shape"),
        (lambda w, x: wb.all_gather(w, x, out=x), r"out\[0\] is .* expected"),
        (lambda w, x: wb.all_gather(w, [each[:2] for each in x], out=x), "overlaps"),
        (lambda w, x: wb.all_gather(w, [(x[0],), (x[1], x[1])]), "tuples of one length"),
        (lambda w, x: wb.all_to_all(w, [each[:3] for each in x]), "multiple of the 2 ranks"),
        (lambda w, x: wb.all_to_all(w, x, out=x), "overlaps"),
        (lambda w, x: wb.all_to_all(w, x, input_splits=[2, 2]), "2 lists of 2 row counts"),
        (lambda w, x: wb.all_to_all(w, x, input_splits=[[5, -1], [2, 2]]), "at least 0"),
        (lambda w, x: wb.all_to_all(w, x, input_splits=[[1, 2], [2, 2]]), "comes to 3 rows"),
        (lambda w, x: wb.all_to_all(w, x, output_splits=[[1, 3], [2, 2]]), r"peers send \[2, 2\]"),
        (lambda w, x: wb.reduce_scatter(w, [each[:3].int() for each in x]), "multiple of the 2"),
        (lambda w, x: wb.reduce_scatter(w, x), "dtype must be"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with wb.World(2, backend="cpu") as world, pytest.raises(wb.InvalidArgument, match=message):
        call(world, inputs(world, 4, 8))
