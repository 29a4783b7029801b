"""LoopBatchMatMul against a loop written out, and the kernels for thin products."""

import numpy as np
import pytest

from clsched import InputError, ModelError
from clsched.ops import products
from clsched.ops.addressing import Addressing
from clsched.ops.matmul import LoopBatchMatMul
from clsched.ops.products.dots import Dots
from support import (
    DEVICES,
    EACH_KIND,
    SMALL_GPU,
    assert_close,
    check,
    graph_of,
    launches,
    normal,
    plan_for,
    run,
)


def looped(op, operands, indices):
    """The definition, one product at a time."""
    e, depth, h = op.size
    given = iter(indices)
    sides = [side for side in (op.a, op.b, op.bias, op.output) if side]
    starts = [
        side.offset + side.step * (next(given) if side.indexed else np.arange(op.loop_number))
        for side in sides
    ]
    flat = [operand.astype(np.float64).ravel() for operand in operands]
    result = np.zeros(np.prod(op.shape))
    for *reads, write in zip(*starts, strict=True):
        a, b, *bias = (x[at:] for x, at in zip(flat, reads, strict=True))
        a, b = a[: e * depth], b[: depth * h]
        a = a.reshape(depth, e).T if op.transpose_a else a.reshape(e, depth)
        b = b.reshape(h, depth).T if op.transpose_b else b.reshape(depth, h)
        result[write : write + e * h] = (a @ b + (bias[0][:h] if bias else 0)).ravel()
    return result.reshape(op.shape).astype(np.float32)


def check_loop(op, operands, indices=(), **options):
    graph, inputs = graph_of(lambda g, *x: g.apply(op, *x), *operands, *indices, varying=())
    assert_close(run(graph, inputs, **options)["y0"], looped(op, operands, indices))


@pytest.mark.oclgrind
@EACH_KIND
@pytest.mark.parametrize("transposed", [(False, True), (True, False)])
def test_offsets_steps_transposes_and_bias(rng, facts, transposed):
    sides = Addressing(3, 17), Addressing(1, 0), Addressing(2, 25)
    op = LoopBatchMatMul(4, (3, 5, 7), *sides, (101,), Addressing(1, 8), *transposed)
    check_loop(op, [normal(rng, 70), normal(rng, 36), normal(rng, 32)], facts=facts)


@EACH_KIND
def test_every_side_indexed(rng, facts):
    a, b, bias, output = (Addressing(0, step, indexed=True) for step in (6, 12, 4, 8))
    op = LoopBatchMatMul(3, (2, 3, 4), a, b, output, (5, 2, 4), bias)
    operands = [normal(rng, 4, 2, 3), normal(rng, 2, 3, 4), normal(rng, 3, 4)]
    indices = np.array([[3, 0, 3], [1, 1, 0], [2, 0, 1], [4, 0, 2]])
    check_loop(op, operands, list(indices), facts=facts)
    indices[1, 2] = 2
    with pytest.raises(InputError, match="index 2 is out of range"):
        check_loop(op, operands, list(indices), facts=facts)


def test_a_loop_that_leaves_its_tensor_is_refused(rng):
    op = LoopBatchMatMul(3, (2, 2, 2), Addressing(0, 4), Addressing(), Addressing(0, 4), (12,))
    with pytest.raises(ModelError):
        check_loop(op, [normal(rng, 11), normal(rng, 4)])


@EACH_KIND
def test_halves_accumulate_in_float32(facts):
    ones = np.ones((2, 3, 4100), np.float16)
    got = check(lambda g, x: x @ x.transpose(0, 2, 1), ones, facts=facts, precision="fp16")
    assert (got["y0"] == 4100).all()


@EACH_KIND
def test_broadcast_batches_and_vectors(rng, facts):
    arrays = normal(rng, 2, 1, 3, 8), normal(rng, 5, 8, 6), normal(rng, 8)
    check(lambda g, a, b, v: (a @ b, a @ v, v @ b), *arrays, varying=(), facts=facts)


@pytest.mark.oclgrind
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("variant", [Dots(1, 32), Dots(4, 2), Dots(3, 1)], ids=repr)
def test_dots(rng, monkeypatch, variant, precision):
    monkeypatch.setattr(products, "_FAMILIES", [lambda problem, device: [variant]])
    first, second, bias = normal(rng, 13, 136) / 4, normal(rng, 136, 7) / 8, normal(rng, 136)

    def model(g, x):
        hidden = (x @ first + bias).relu()
        return hidden @ second, hidden @ hidden.transpose(0, 2, 1), x.transpose(0, 2, 1) @ hidden

    check(model, normal(rng, 2, 5, 13), varying=(0, 1), facts=SMALL_GPU, precision=precision)


@pytest.mark.parametrize("device", ["gpu", "hopper"])
def test_thin_products_take_one_launch_each(rng, device):
    weights = normal(rng, 729, 512)

    def model(g, x):
        return (x @ x.transpose(0, 2, 1)).flatten() @ weights

    plan = plan_for(*graph_of(model, normal(rng, 1, 27, 32)), DEVICES[device], queues=1)
    assert [launch.family for launch in launches(plan)] == ["products_dots"] * 2
