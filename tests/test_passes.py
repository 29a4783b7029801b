"""What the compiler's passes save, seen in the plan, and that the results stay right."""

import numpy as np
import pytest

from clsched import ops
from clsched.builder import Traced
from clsched.compiler import Signature
from clsched.extent import traced
from clsched.ops.counting import from_extents
from clsched.ops.elementwise import apply
from clsched.plan import DOWNLOAD_QUEUE, UPLOAD_QUEUE, Upload
from clsched.tensor import FLOAT16, FLOAT32, Kind
from support import DEVICES, assert_close, graph_of, launches, normal, plan_for, reference, run

CHANNELS = 32


@pytest.fixture
def image(rng):
    return normal(rng, 2, CHANNELS, 6, 5)


@pytest.fixture
def conv(rng):
    def convolved(x, taps=1, inputs=CHANNELS):
        weights = normal(rng, CHANNELS, inputs, taps, taps) / np.float32(inputs**0.5 * taps)
        return x.builder.conv(x, weights, normal(rng, CHANNELS), pads=taps // 2)

    return convolved


def compiled(function, *arrays, **options):
    """The launches on a plain GPU, once the graph has given the right result."""
    graph, inputs = graph_of(function, *arrays)
    assert_close(run(graph, inputs), reference(graph, inputs))
    return launches(plan_for(graph, inputs, **options))


def copies(found):
    return [launch for launch in found if launch.family == "map"]


def test_constants_are_folded(rng):
    a, b = normal(rng, 20, 30), normal(rng, 30, 5)
    (launch,) = compiled(lambda g, x: x + (g.constant(a) @ b).map("tanh"), normal(rng, 2, 20, 5))
    assert [view.storage.size for view in launch.reads if view.storage.kind is Kind.WEIGHT] == [100]


def test_shape_arithmetic_needs_no_launch(image):
    def halved_rows(x):
        shape = from_extents(np.array([x.shape[0], -1], object))
        return ops.Reshape(apply("mul", apply("max", shape, -1), 1).extents())(x)

    assert len(compiled(lambda g, x: g.apply(Traced(halved_rows), x).relu(), image)) == 1


def test_repeated_work_is_done_once_and_unused_work_never(image):
    def network(g, x):
        x.softmax()
        return g.pool(x, "max", 2) - g.pool(x, "max", 2) * 3

    assert len(compiled(network, image)) == 1


def test_batch_norm_folds_into_the_weights(rng, image, conv):
    statistics = [*(normal(rng, CHANNELS) for _ in range(3)), 1 + abs(normal(rng, CHANNELS))]
    (folded,) = compiled(lambda g, x: g.batch_norm(conv(x), *statistics), image)
    (plain,) = compiled(lambda g, x: conv(x), image)
    assert folded.name == plain.name


def test_batch_norm_leaves_a_shared_convolution_alone(rng, image, conv):
    def network(g, x):
        y = conv(x)
        return g.batch_norm(y, *(1 + abs(normal(rng, CHANNELS)) for _ in range(4))), y

    found = compiled(network, image)
    assert (len(found), len(copies(found))) == (2, 1)


def test_a_factor_along_another_axis_is_not_taken_for_the_channels(rng, conv):
    factors = normal(rng, CHANNELS)
    assert len(compiled(lambda g, x: conv(x) * factors, normal(rng, 1, CHANNELS, 2, CHANNELS))) == 1


def test_activations_and_residuals_join_their_producer(image, conv):
    def block(g, x):
        y = conv(conv(x).relu())
        return (y * y.map("sigmoid") + x).map("relu6")

    found = compiled(block, image)
    assert (len(found), copies(found)) == (2, [])


def test_a_long_elementwise_chain_is_cut_into_few_launches(image):
    def chain(g, x):
        for _ in range(50):
            x = (x + 0.5).map("tanh")
        return x

    assert len(compiled(chain, image)) <= 3


def test_nested_concats_are_written_in_place(image, conv):
    def inception(g, x):
        inner = g.concat([conv(x).relu(), g.pool(x, "max", 3, pads=1)], 1)
        return conv(g.concat([conv(x), inner], 1), inputs=3 * CHANNELS)

    found = compiled(inception, image)
    assert (len(found), copies(found)) == (4, [])
    assert len({launch.writes[0].storage for launch in found}) == 2


def test_a_tensor_in_two_places_is_copied_to_the_second(image, conv):
    def twice(g, x):
        y = conv(x)
        return g.concat([y, y], 1)

    assert len(copies(compiled(twice, image))) == 1


def test_views_cost_no_launch(image):
    def network(g, x):
        return (x.transpose(0, 3, 1, 2)[:, ::-2, 1:] * 2).flatten()[:, None]

    assert len(compiled(network, image)) == 1


def test_no_layout_is_copied_between_row_major_ends(rng, image, conv):
    def network(g, x):
        y = conv(g.pool(conv(x, 3), "average", 2), 3)
        return y.flatten() @ normal(rng, CHANNELS * 5 * 4, 3), conv(y)

    assert copies(compiled(network, image)) == []


def test_fp16_stores_halves_between_the_models_own_dtypes(image, conv):
    plan = plan_for(*graph_of(lambda g, x: conv(conv(x).relu()), image), precision="fp16")
    assert [launch.writes[0].dtype for launch in launches(plan)] == [FLOAT16, FLOAT32]


@pytest.mark.parametrize("device", DEVICES)
def test_a_size_class_shares_one_plan_and_its_kernels(rng, conv, device):
    def network(g, x):
        return g.pool(conv(x, 3).relu(), "max", 2, strides=2).mean(2, 3).softmax()

    graph, inputs = graph_of(network, normal(rng, 3, CHANNELS, 20, 17), varying=(0, 2, 3))
    other = {"x0": normal(rng, 4, CHANNELS, 31, 26)}
    first, second = (plan_for(graph, each, DEVICES[device]) for each in (inputs, other))
    assert first.scope.bind(Signature.of(graph, [other["x0"].shape])[1])
    assert [a.name for a in launches(first)] == [a.name for a in launches(second)]


@pytest.mark.parametrize("queues", range(1, 9))
def test_branches_spread_over_the_queues_and_start_on_their_own_input(rng, queues):
    def branches(g, *inputs):
        return [(x * normal(rng, 64, 1)).reshape(-1).softmax()[:4] for x in inputs]

    plan = plan_for(*graph_of(branches, *normal(rng, 8, 1000), varying=()), queues=queues)
    transfers = {UPLOAD_QUEUE, DOWNLOAD_QUEUE} if queues > 1 else set()
    assert {step.queue for step in plan.steps} == {*range(queues), *transfers}
    for step in plan.steps:
        awaited = [plan.steps[wait].action for wait in step.waits]
        for upload in (action for action in awaited if isinstance(action, Upload)):
            assert upload.storage in [view.storage for view in step.action.reads]


def test_a_line_of_launches_needs_two_buffers(image, conv):
    def line(g, x):
        for _ in range(10):
            x = conv(x)
        return x

    plan = plan_for(*graph_of(line, image), queues=1)
    assert [max(traced(s.nbytes) for s in sharers) for sharers in plan.buffers] == [
        image.nbytes
    ] * 2


def test_growing_concats_copy_nothing(rng):
    kernels = [normal(rng, 4, channels, 1, 1) for channels in (3, 4, 8, 12)]

    def dense_block(g, x):
        features = [g.conv(x, kernels[0])]
        for kernel in kernels[1:]:
            features.append(g.conv(g.concat(features, 1), kernel))
        return g.pool(g.concat(features, 1), "max", 2)

    source = normal(rng, 2, 3, 5, 4)
    plan = plan_for(*graph_of(dense_block, source))
    assert "map" not in {launch.family for launch in launches(plan)}
    graph, inputs = graph_of(dense_block, source)
    assert_close(run(graph, inputs), reference(graph, inputs))
