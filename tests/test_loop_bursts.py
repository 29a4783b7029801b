"""Loops that the host drives several iterations at a time, against ONNX Runtime."""

import anyio
import numpy as np
import pytest
from onnx_cases import KINDS, parsed

from clsched import InputError
from support import assert_close, engine_for, normal, onnxruntime_outputs, run


def round_trips(model, requests, **options):
    """Checks each request, and counts the plans that it ran."""

    async def main():
        counts = [0]
        async with engine_for(model, **options) as engine:
            for inputs in requests:
                assert_close(await engine.run(inputs), onnxruntime_outputs(model, inputs))
                counts.append(sum(engine.stats().batches.values()))
        return np.diff(counts).tolist()

    return anyio.run(main)


def recurrence(condition="more = Less(late, last)", step="t = Tanh(sum)"):
    """As tf2onnx writes one: the counter and the weights are state."""
    return parsed(f"""(float[N, 2] x, float[2] h, int32 stop, int64 limit, bool c)
            => (float[2] y, float[?, 2] rows, int32 count) {{
        zero = Constant<value = int32 {{0}}>()
        w0 = Constant<value = float[2, 2] {{0.5, -0.3, 0.8, 0.1}}>()
        count, y, w1, rows = Loop(limit, c, zero, h, w0) <
            body = b (int64 i, bool going, int32 at, float[2] s, float[2, 2] w)
                    => (bool more, int32 next, float[2] t, float[2, 2] same, float[2] row) {{
                one = Constant<value = int32 {{1}}>()
                next = Add(at, one)
                late = Cast<to = 1>(next)
                last = Cast<to = 1>(stop)
                same = Identity(w)
                [pick] item = Gather(x, at)
                product = MatMul(s, w)
                sum = Add(product, item)
                {step}
                number = Cast<to = 1>(i)
                row = Mul(t, number)
                {condition}
            }}
        >
    }}""")


def request(rng, length, stop=None, limit=1 << 62):
    inputs = {"x": normal(rng, length, 2), "h": normal(rng, 2), "c": np.array(True)}
    return inputs | {"stop": np.array(stop or length, np.int32), "limit": np.array(limit)}


@KINDS
def test_a_loop_that_counts_runs_in_bursts_and_never_past_its_end(rng, facts):
    requests = [request(rng, length) for length in (1, 3, 16, 37)]
    requests += [request(rng, 37, stop=20), request(rng, 21, stop=99, limit=21)]
    trips = round_trips(recurrence(), requests, facts=facts)
    assert [count - trips[0] + 1 for count in trips] == [1, 3, 1, 4, 2, 3]


def test_a_loop_that_data_ends_runs_an_iteration_at_a_time(rng):
    model = recurrence("peak = ReduceMax<keepdims = 0>(item) more = Less(peak, last)")
    inputs = request(rng, 20, stop=50)
    inputs["x"][18, 0] = 60
    assert round_trips(model, [inputs])[0] >= 19


def test_a_body_that_needs_the_host(rng):
    step = """positive = Relu(sum) found = NonZero(positive) many = Size(found)
        share = Cast<to = 1>(many) shifted = Sub(sum, share) t = Tanh(shifted)"""
    assert round_trips(recurrence(step=step), [request(rng, 21)])[0] > 21


def test_a_bad_index_within_a_burst_names_its_node(rng):
    with pytest.raises(InputError, match=r"'pick'.* 10 is out of range"):
        run(recurrence(), request(rng, 10, stop=16))


def test_a_scan_in_both_directions(rng):
    model = parsed("""(float[3] h, float[3, N] a, float[N, 3] b) => (float[3] y, float[3, N] rows) {
        y, rows = Scan(h, a, b) <
            num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [0, 1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = g (float[3] s, float[3] p, float[3] q) => (float[3] t, float[3] row) {
                product = Mul(s, p)
                sum = Add(product, q)
                t = Tanh(sum)
                row = Neg(s)
            }
        >
    }""")
    requests = [
        {"h": normal(rng, 3), "a": normal(rng, 3, n), "b": normal(rng, n, 3)} for n in (2, 37)
    ]
    assert round_trips(model, requests) == [2, 4]
