"""What callers may pass, and what they are told when it will not do."""

from collections import OrderedDict
from types import MappingProxyType

import anyio
import numpy as np
import pytest
from traffic import TABLE, filled, lookup, model_of, plus_one

import clsched
from support import CPU, assert_close, engine_for, normal, run, run_each

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def read_only(array):
    copy = array.copy()
    copy.flags.writeable = False
    return copy


def test_arrays_of_every_form_give_the_result_of_a_clean_one(tmp_path):
    np.save(tmp_path / "x.npy", X)
    forms = [
        X.astype(np.float64),
        X.astype(np.float16),
        X.astype(np.uint8),
        X.astype(">f4"),
        X.tolist(),
        tuple(X),
        np.asfortranarray(X),
        X.repeat(2, 1)[:, ::2],
        X[::-1].copy()[::-1],
        read_only(X),
        np.frombuffer(b"?" + X.tobytes(), np.float32, offset=1).reshape(3, 4),
        np.load(tmp_path / "x.npy", mmap_mode="r"),
        memoryview(X),
    ]
    requests = [{"x": form} for form in forms] + [OrderedDict(x=X), MappingProxyType({"x": X})]
    np.savez(tmp_path / "inputs.npz", x=X)
    with np.load(tmp_path / "inputs.npz") as archive:
        for outputs in run_each(plus_one(), [*requests, archive]):
            assert type(outputs["y"]) is np.ndarray
            assert_close(outputs["y"], X + 1, 0)


def test_indices_of_any_type_that_keeps_their_values():
    forms = [np.int32([3, 1]), np.uint64([3, 1]), [3, 1], np.float32([3, 1]), range(3, 0, -2)]
    for outputs in run_each(lookup(), [{"x": form} for form in forms]):
        assert_close(outputs["y"], TABLE[[3, 1]], 0)


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X)
    forms = [x, x.double(), x.T.contiguous().T, x.clone().requires_grad_(), x.bfloat16()]
    for outputs in run_each(plus_one(), [{"x": form} for form in forms]):
        assert_close(outputs["y"], X + 1, 0)


def test_large_arrays_that_need_converting_and_empty_batches():
    large = np.arange(1 << 20, dtype=np.float64).reshape(4, -1).T
    for x in (large, np.zeros((0, 4))):
        assert_close(run(plus_one(), {"x": x})["y"], np.float32(x + 1), 0)
    assert run(lookup(), {"x": []})["y"].shape == (0, 4)


@pytest.mark.parametrize("sizes", [(2047, 1536, 1025), (150_001, 131_073), (1_000_003, 524_289)])
def test_lengths_with_odd_bytes_arrive_whole(rng, sizes):
    """Repeated, so that large outputs also arrive in lent memory."""
    requests = [{"x": normal(rng, size)} for size in sizes * 3]
    results = run_each(plus_one(("length",)), requests, facts=CPU)
    for inputs, outputs in zip(requests, results, strict=True):
        assert_close(outputs["y"], inputs["x"] + 1, 0)


def test_outputs_belong_to_the_caller():
    g = clsched.GraphBuilder()
    x = g.input("x", ("batch", 4))
    for name, tensor in {"same": x, "a": (y := x + 1), "b": y, "table": g.constant(TABLE)}.items():
        g.output(name, tensor)
    first, second = run_each(g.build(), [{"x": X}, {"x": X}])
    arrays = [X, TABLE, *first.values(), *second.values()]
    assert all(array.flags.writeable for array in arrays)
    assert sum(np.shares_memory(a, b) for a in arrays for b in arrays) == len(arrays)


IMAGES = plus_one(("batch", 3, 8, 8))
BAD = [
    (plus_one(), {}, "missing input 'x'"),
    (plus_one(), {"X": X}, "missing input 'x'; unknown input 'X'"),
    (plus_one(), {"x": X, "extra": X}, "unknown input 'extra'"),
    (plus_one(), X, "must map the names 'x' to arrays"),
    (plus_one(), {"x": X.T}, r"\(4, 3\), not \(batch, 4\)"),
    (plus_one(), {"x": X[0]}, "lacks the batch axis"),
    (plus_one(), {"x": None}, "'x'"),
    (plus_one(), {"x": [[1, 2, 3, 4], [1]]}, "not an array"),
    (plus_one(), {"x": X.astype(str)}, "must hold numbers"),
    (plus_one(), {"x": X * 1j}, "must hold numbers"),
    (plus_one(), {"x": np.ma.masked_less(X, 3)}, "masked"),
    (plus_one(), {"x": np.full((1, 4), 1e300)}, r"cannot hold its value 1e\+300"),
    (plus_one(), {"x": np.full((1, 4), 2**24 + 1)}, "cannot hold its value 16777217"),
    (plus_one(), {"x": np.broadcast_to(X[0], (1 << 30, 4))}, "elements"),
    (IMAGES, {"x": np.zeros((1, 8, 8, 3), np.float32)}, "NHWC.*NCHW"),
    (IMAGES, {"x": np.zeros((8, 8, 3), np.uint8)}, "one HWC image"),
    (lookup(), {"x": [1.5]}, "cannot hold its value 1.5"),
    (lookup(), {"x": [np.nan]}, "cannot hold its value nan"),
    (lookup(), {"x": np.uint64([2**63])}, "cannot hold its value 9223372036854775808"),
    (lookup(), {"x": [2**70]}, "'x'"),
    (model_of(lambda g, x: x + 1, ("b",), np.int32), {"x": [2**32]}, "cannot hold"),
]


@pytest.mark.parametrize(("graph", "inputs", "message"), BAD)
def test_a_bad_input_is_named(graph, inputs, message):
    with pytest.raises(clsched.InputError, match=message):
        run(graph, inputs)


@pytest.mark.anyio
async def test_a_flood_of_conversions_takes_few_threads():
    inputs = {"x": filled(1, 1 << 15)["x"].astype(np.float64)}
    async with engine_for(plus_one()) as engine:
        await engine.run(inputs)
        before = len(engine.device.workers._threads)
        async with anyio.create_task_group() as group:
            for _ in range(300):
                group.start_soon(engine.run, inputs)
        assert len(engine.device.workers._threads) < before + 100
        assert engine.stats().completed == 301


@pytest.mark.parametrize(
    "options",
    [{"precision": "half"}, {"queues": 0}, {"queues": 65}, {"max_batch": 1.5}, {"device": []}]
    + [{"max_waiting": bad} for bad in (-1, None)],
)
def test_a_bad_setting_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        clsched.Engine(plus_one(), **options)
