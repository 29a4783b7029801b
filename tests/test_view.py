"""A `View` names the elements that NumPy's strides would."""

import numpy as np
import pytest

from clsched.errors import ShapeError
from clsched.extent import Scope, traced
from clsched.tensor import INT32, View, broadcast_shapes, channels_last


def factored(rng, size):
    shape = []
    for _ in range(rng.integers(4)):
        shape.append(int(rng.choice([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return (*shape, size)


def changed(rng, view, array):
    axis = int(rng.integers(array.ndim))
    extent = array.shape[axis]
    match rng.integers(5):
        case 0:
            permutation = rng.permutation(array.ndim).tolist()
            return view.transposed(permutation), array.transpose(permutation)
        case 1:
            start, step = int(rng.integers(extent)), int(rng.choice([-2, -1, 1, 2]))
            array = array[(*[slice(None)] * axis, slice(start, None, step))]
            return view.sliced(axis, start, array.shape[axis], step), array
        case 2:
            shape = (2, *(3 if n == 1 else n for n in array.shape))
            return view.broadcast(shape), np.broadcast_to(array, shape)
        case 3:
            outer = factored(rng, extent)[0]
            split = view.split(axis, outer, extent // outer)
            return split, array.reshape(split.shape)
    shape = factored(rng, array.size)
    reshaped, expected = view.reshaped(shape), array.reshape(shape)
    assert (reshaped is not None) == np.may_share_memory(array, expected)
    return (reshaped, expected) if reshaped else (view, array)


def test_chains_of_changes_match_numpy(rng):
    for _ in range(500):
        shape = tuple(rng.integers(1, 7, rng.integers(1, 5)).tolist())
        elements = np.arange(np.prod(shape), dtype=INT32)
        view, array = View.fresh(INT32, shape), elements.reshape(shape)
        for _ in range(4):
            view, array = changed(rng, view, array)
            np.testing.assert_array_equal(view.picker(traced)(elements), array, strict=True)
            assert view.is_dense() == array.flags.c_contiguous


def test_a_view_of_varying_extents_holds_for_other_sizes():
    scope = Scope()
    batch, width = scope.variable(3), scope.variable(5)
    view = View.fresh(INT32, (batch, 4, 2, width), channels_last(4))
    assert view.order == channels_last(4) and view.is_dense(view.order)
    assert view.reshaped((batch, width * 8)) is None
    view = view.reshaped((batch, 4, width * 2)).sliced(2, width * 2 - 1, width, -2)
    elements = np.arange(4 * 2 * 7 * 4, dtype=INT32)
    expected = elements.reshape(4, 14, 4).transpose(0, 2, 1)[:, :, ::-2]
    np.testing.assert_array_equal(view.picker(scope.bind([4, 7]))(elements), expected)


def test_views_coincide_whatever_the_strides_of_unit_axes():
    view = View.fresh(INT32, (1, 4, 4))
    assert view.coincides(View(view.storage, view.shape, (99, 4, 1)))
    assert not view.coincides(view.transposed((0, 2, 1)))
    assert not view.coincides(View.fresh(INT32, view.shape))


def test_broadcasting_matches_numpy(rng):
    for _ in range(300):
        shapes = [tuple(rng.integers(0, 3, rng.integers(4)).tolist()) for _ in range(3)]
        try:
            expected = np.broadcast_shapes(*shapes)
        except ValueError:
            with pytest.raises(ShapeError):
                broadcast_shapes(*shapes)
        else:
            assert broadcast_shapes(*shapes) == expected
