"""Users' own nodes: an OpenCL kernel, or a Python function on the host.

The compiler cannot see into them, so it never folds or merges them.
"""

import inspect
import re
from collections.abc import Awaitable, Callable, Generator, Sequence
from functools import partial
from typing import Any

import numpy as np
from attrs import field, frozen

from clsched.ctype import stored_type
from clsched.errors import ModelError
from clsched.extent import Extent, Sizes, ceil_div, same
from clsched.graph import AxisMap, Call, Primitive
from clsched.kernel import Launch
from clsched.plan import HostCall
from clsched.site import Site
from clsched.tensor import Array, TensorType, View

type Results = Callable[..., TensorType | Sequence[TensorType]]


def _like_first(*inputs: TensorType) -> TensorType:
    if not inputs:
        raise ModelError("a node with no input must be given `results`")
    return inputs[0]


@frozen(eq=False)
class _Custom(Primitive):
    results: Results = field(default=_like_first, kw_only=True)
    """From the inputs' types to those of the outputs."""
    batchable: bool = field(default=False, kw_only=True)
    """Promises that each row of the outputs depends only on that row of the inputs."""

    foldable = False
    placeable = False

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        results: Any = self.results(*inputs)
        types = list(results) if isinstance(results, list | tuple) else [results]
        if not types or not all(isinstance(kind, TensorType) for kind in types):
            raise ModelError(f"`results` must return a TensorType or several, not {results!r}")
        return types

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        rows = [value.shape[0] for value in call.outputs if value.rank]
        if not self.batchable or len(rows) < len(call.outputs):
            return super().axis_maps(call)
        return [
            tuple(
                0 if axis == 0 and all(same(extent, count) for count in rows) else None
                for axis, extent in enumerate(value.shape)
            )
            for value in call.inputs
        ]

    def needs_range(self, call: Call) -> bool:
        return True


@frozen(eq=False)
class Kernel(_Custom):
    """The function `entry` of OpenCL C `source`, over a grid of one dimension.

    It takes a pointer to each input, one to each output, and then `int`s. Tensors are row-major,
    in the model's dtypes. The grid is `work_items` rounded up to a multiple of `group_size`.
    """

    source: str = field(repr=False)
    entry: str = field()
    work_items: Callable[..., Extent] | None = field(default=None, kw_only=True)
    """From the inputs' types. By default, the first output's size."""
    arguments: Callable[..., Sequence[Extent]] | None = field(default=None, kw_only=True)
    """From the inputs' types to the `int`s. By default there is one, `work_items`."""
    group_size: int = field(default=64, kw_only=True)

    @entry.validator
    def _is_a_name(self, _: object, entry: str) -> None:
        if not (entry.isascii() and entry.isidentifier()):
            raise ModelError(f"a kernel's entry is the name of a function, not {entry!r}")

    def reference(self, *inputs: Array) -> Sequence[Array]:
        raise ModelError(f"the kernel {self.entry} can only run on a device")

    def lower(self, site: Site) -> None:
        if not 1 <= self.group_size <= site.device.max_threads:
            raise ModelError(
                f"{site.device.name} runs groups of 1 to {site.device.max_threads} work-items, "
                f"not {self.group_size}"
            )
        types = [value.type for value in site.call.inputs]
        items = self.work_items(*types) if self.work_items else site.outputs[0].size
        if items < 1:
            raise ModelError(f"{items} work-items cannot write the kernel's outputs")
        numbers = tuple(self.arguments(*types)) if self.arguments else (items,)
        if not all(
            -(2**31) <= number < 2**31 and _is_whole(number) for number in (items, *numbers)
        ):
            raise ModelError(
                f"work-items and arguments are 32-bit integers, not {items}, {numbers}"
            )
        reads = [_plain(site, *pair) for pair in zip(site.inputs, types, strict=True)]
        views = (*reads, *site.outputs)
        _check_pointers(self.source, self.entry, views)
        kinds = ["global void*"] * len(views) + ["int"] * len(numbers)
        names = [f"argument{n}_" for n in range(len(kinds))]
        launch = Launch(
            "custom",
            f"{self.entry}({', '.join(names)});",
            tuple(f"{kind} {name}" for kind, name in zip(kinds, names, strict=True)),
            (*(view.storage for view in views), *numbers),
            ceil_div(items, self.group_size),
            self.group_size,
            tuple(reads),
            tuple(site.outputs),
            definitions=f'#line 1 "{self.entry}"\n{self.source}\n#line 1 "the call"',
            chainable=False,
        )
        site.emit(launch)


_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_ELEMENT = re.compile(r"\b(u?(?:char|short|int|long)|half|float|double)\d*\b")


def _check_pointers(source: str, entry: str, views: Sequence[View]) -> None:
    """C would let a `float*` read a tensor of integers. Macros and typedefs go unchecked."""
    declared = re.search(rf"\bvoid\s+{entry}\s*\(([^()]*)\)", _COMMENT.sub(" ", source))
    for parameter, view in zip(declared[1].split(",") if declared else (), views, strict=False):
        element = _ELEMENT.search(re.sub(r"\bunsigned\s+", "u", parameter))
        if element and element[1] != stored_type(view.dtype):
            raise ModelError(
                f"the parameter `{parameter.strip()}` of {entry} gets a tensor of {view.dtype}: "
                f"declare it as `global {stored_type(view.dtype)}*`"
            )


def _is_whole(number: object) -> bool:
    return hasattr(number, "__index__")


def _plain(site: Site, view: View, kind: TensorType) -> View:
    """Row-major, in the model's dtype, and at the start of a buffer, which is aligned."""
    if same(view.offset, 0):
        return site.arranged(view, dtype=kind.dtype)
    copy = View.fresh(kind.dtype, view.shape)
    site.copy(view, copy)
    return copy


@frozen(eq=False)
class HostStep(_Custom):
    """`function(*arrays)` returns an array or several. It may block, or be async.

    It gets arrays in the model's dtypes that it may keep. Those of constants are read-only.
    """

    function: Callable[..., Any]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        return _as_sequence(self.function(*inputs))

    def lower(self, site: Site) -> None:
        values, label, writes = site.call.inputs, site.label, tuple(site.outputs)
        constants = {n: _read_only(v.array()) for n, v in enumerate(values) if v.key}
        dtypes = [value.dtype for value in values]

        def call(sizes: Sizes, *arrays: Array) -> Sequence[Array] | Awaitable[Sequence[Array]]:
            given = iter(arrays)
            arguments = [
                constants[n] if n in constants else np.array(next(given), dtype, order="C")
                for n, dtype in enumerate(dtypes)
            ]
            check = partial(_checked, writes=writes, sizes=sizes, label=label)
            if inspect.iscoroutinefunction(self.function):
                return _Later(partial(self.function, *arguments), check)
            results = self.function(*arguments)
            return (
                _Later(lambda: results, check) if inspect.isawaitable(results) else check(results)
            )

        reads = tuple(view for n, view in enumerate(site.inputs) if n not in constants)
        site.host(HostCall(call, reads, writes))


@frozen
class _Later:
    """Unlike a coroutine, it can be dropped without a warning when its request is cancelled."""

    start: Callable[[], Awaitable[object]]
    check: Callable[[object], Sequence[Array]]

    def __await__(self) -> Generator[Any, None, Sequence[Array]]:
        return self.check((yield from self.start().__await__()))


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _as_sequence(results: Any) -> Sequence[Any]:
    return results if isinstance(results, tuple | list) else [results]


def _checked(results: object, writes: Sequence[View], sizes: Sizes, label: str) -> Sequence[Array]:
    arrays = _as_sequence(results)
    if len(arrays) != len(writes):
        raise ModelError(f"node {label!r} returned {len(arrays)} results, not {len(writes)}")
    for array, view in zip(arrays, writes, strict=True):
        shape = tuple(map(sizes, view.shape))
        if not isinstance(array, np.ndarray | np.generic):
            raise ModelError(f"node {label!r} returned a {type(array).__name__}, not an array")
        if (array.dtype, array.shape) != (view.dtype, shape):
            raise ModelError(
                f"node {label!r} returned {array.dtype}{list(array.shape)}, "
                f"but its `results` says {view.dtype}{list(shape)}"
            )
    return [np.asarray(array) for array in arrays]
