"""Sees neighbouring groups of a convolution as one, with their channels side by side."""

from clsched.ops.products.problem import Product
from clsched.tensor import View


def can_join(problem: Product, groups: int) -> bool:
    """Whether the source, the result and its operands can all be `joined` without a copy."""
    result = problem.result
    views = (problem.source, result.view, *(view for _, view in result.operands))
    return all(view.rank == len(problem.window) + 3 and _joining(view, groups) for view in views)


def joined(view: View, groups: int) -> View:
    """(group, ..., channel) with every so many groups as one."""
    found = _joining(view, groups)
    assert found is not None
    return found


def _joining(view: View, groups: int) -> View | None:
    count, *pixels, channels = view.shape
    parted = view.reshaped((count // groups, groups, *pixels, channels))
    moved = parted and parted.transposed((0, *range(2, view.rank), 1, view.rank))
    return moved and moved.reshaped((count // groups, *pixels, groups * channels))
