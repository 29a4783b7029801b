"""Writes the addressing in a kernel, so that templates work on any strided view.

A kernel has its own few coordinates. Each stands for a group of a view's axes, flattened in
row-major order: a convolution's row is (sample, y, x). Vectors run along the last coordinate.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from attrs import evolve

from clsched import ctype
from clsched.bands import Bands
from clsched.errors import ModelError
from clsched.extent import Extent, Sym, ceil_div, multiple_of, product, same, typical
from clsched.formula import OWN, Result
from clsched.kernel import DeviceInfo, Launch, render
from clsched.tensor import FLOAT16, FLOAT32, FLOAT64, DType, Kind, Storage, View, merged_axes

type Coordinate = str | int
_MAP_RUN, _MAP_HEIGHT = 128, 32
_LOAD_TEXEL = "#define load_texel(image, at) read_imagef(image, (int)((uint)(at) / 4))"


class Code:
    """Collects the parameters of one launch as its template uses them."""

    def __init__(self, device: DeviceInfo, *, general: bool = False) -> None:
        """A `general` kernel takes even fixed extents as arguments."""
        self.device = device
        self._general = general
        self._parameters: list[str] = []
        self._arguments: list[Storage | Extent] = []
        self._numbers: dict[object, str] = {}
        self._buffers: dict[Storage, str] = {}
        self._preamble: list[str] = []
        self._reads: list[View] = []
        self._writes: list[View] = []
        self._images: set[int] = set()

    def number(self, extent: Extent, role: object = None) -> str:
        """A literal if the extent is fixed, or else a parameter.

        In a general kernel, equal extents share a parameter only if they have the same `role`:
        a chance equality must not change the source.
        """
        if isinstance(extent, Sym):
            key: object = extent.terms
        elif not self._general:
            return str(extent) if extent >= 0 else f"({extent})"
        elif role is None:
            return self.argument(extent)
        else:
            key = (role, extent)
        if key not in self._numbers:
            self._numbers[key] = self.argument(extent)
        return self._numbers[key]

    def argument(self, extent: Extent) -> str:
        """A parameter even if the extent is fixed, so that more launches share a program."""
        return self._parameter("int", "n", extent)

    def unravel(
        self, index: Coordinate, extents: Sequence[Extent], role: object = None
    ) -> list[str]:
        """Expressions for the row-major coordinates of a flat index."""
        coordinates = []
        for axis, extent in enumerate(extents):
            inner = product(extents[axis + 1 :])
            text = f"(uint)({index})" + (
                "" if same(inner, 1) else f" / {self.number(inner, (role, 'inner', axis))}"
            )
            if not same(product(extents[:axis]), 1):
                text += f" % {self.number(extent, (role, axis))}"
            coordinates.append("0" if same(extent, 1) else f"(int)({text})")
        return coordinates

    def read(self, view: View, *groups: Iterable[int]) -> Access:
        """With no groups, each axis is a coordinate."""
        if view.storage.kind is Kind.COUNTING:
            return Access(self, view, self.number(view.offset), groups)
        self._reads.append(view)
        return Access(self, view, self._pointer("const ", view), groups)

    def image(self, storage: Storage) -> str:
        """A parameter for an image over a storage that the launch reads."""
        self._images.add(len(self._parameters))
        self._preamble.append(_LOAD_TEXEL)
        return self._parameter("read_only image1d_buffer_t", "image", storage)

    def passed_on(self, argument: Storage | Extent) -> str:
        """An argument for another launch's body. A storage is a bare pointer, of undeclared use."""
        if not isinstance(argument, Storage):
            return self.number(argument)
        if argument not in self._buffers:
            self._buffers[argument] = self._parameter("global uchar*", "b", argument)
        return self._buffers[argument]

    def write(self, view: View, *groups: Iterable[int]) -> Access:
        self._writes.append(view)
        return Access(self, view, self._pointer("", view), groups)

    def result(self, result: Result, *groups: Iterable[int]) -> Output:
        return Output(self, result, [tuple(group) for group in groups])

    def launch(
        self,
        template: str,
        *,
        tiles: Extent,
        threads: int,
        local_bytes: int = 0,
        flops: Extent = 0,
        definitions: str = "",
        attributes: str = "",
        bands: Bands | None = None,
        **context: Any,
    ) -> Launch:
        """Render kernels/`template`.cl. It also sees `code`, `device` and `threads`."""
        context |= {"code": self, "device": self.device, "threads": threads}
        text = render(f"{template}.cl", context)
        body = "\n".join([*self._preamble, text])
        if not self.device.fp64 and (
            "double" in body or any(view.dtype == FLOAT64 for view in self._reads + self._writes)
        ):
            raise ModelError(f"it needs float64, which {self.device.name} does not have")
        if self.device.is_cpu and threads == 1 and not attributes:
            # Without the hint, CPU runtimes vectorise again across work-items.
            attributes = f"__attribute__((vec_type_hint(float{self.device.vector_width})))"
        return Launch(
            template.replace("/", "_"),
            body,
            tuple(self._parameters),
            tuple(self._arguments),
            tiles,
            threads,
            tuple(self._reads),
            tuple(self._writes),
            local_bytes,
            flops,
            definitions,
            attributes,
            frozenset(self._images),
            chainable=not self._images,
            bands=bands,
        )

    def launch_items(
        self,
        template: str,
        count: Extent,
        work: int = 1,
        *,
        bands: Bands | None = None,
        **context: Any,
    ) -> Launch:
        """Launch a template that handles `count` independent items with `each` of items.cl.

        `work` is about how many elements one item touches. The units of `bands` are items.
        """
        if self.device.is_cpu:
            threads = 1
            share = typical(count) // (8 * self.device.compute_units)
            # A tile is long enough to hide its dispatch, and there are enough to balance.
            span = max(1, 2048 // max(work, 1), min(share, 65536 // max(work, 1)))
            span = 1 << (span.bit_length() - 1)
        else:
            span = threads = min(256 if self.device.ptx else 128, self.device.max_threads)
        spelled = self.number(span) if self.device.is_cpu else span
        context |= {"item_count": self.argument(count), "item_span": spelled}
        context["bands"] = bands and evolve(bands, per_tile=span)
        return self.launch(template, tiles=ceil_div(count, span), threads=threads, **context)

    def _parameter(self, kind: str, prefix: str, argument: Storage | Extent) -> str:
        name = f"{prefix}{len(self._parameters)}_"
        self._parameters.append(f"{kind} {name}")
        self._arguments.append(argument)
        return name

    def _pointer(self, qualifier: str, view: View) -> str:
        kind = f"{qualifier}global {ctype.stored_type(view.dtype)}* restrict"
        name = self._parameter(kind, "p", view.storage)
        if not same(view.offset, 0):
            self._preamble.append(f"{name} += {self.argument(view.offset)};")
        return name


class Access:
    """A view as a kernel addresses it. `pointer` is its first element."""

    def __init__(
        self, code: Code, view: View, pointer: str, groups: Sequence[Iterable[int]]
    ) -> None:
        self._code = code
        self.view = view
        self.pointer = pointer
        self._image: tuple[str, str] | None = None
        self.type = ctype.value_type(view.dtype)
        self.stored_type = ctype.stored_type(view.dtype)
        axes = [tuple(group) for group in groups] or [(axis,) for axis in range(view.rank)]
        self._runs = [
            merged_axes((view.shape[axis] for axis in group), (view.strides[a] for a in group))
            for group in axes
        ]

    def through_image(self, wanted: bool = True) -> Access:
        """Load aligned vectors through the texture cache. See `image_choices`."""
        if wanted:
            self._image = self._code.image(self.view.storage), self._code.argument(self.view.offset)
        return self

    def along(self, group: int, coordinate: Coordinate) -> str:
        """The part of an element's offset that one coordinate gives."""
        runs = self._runs[group]
        role = (self.pointer, group)
        if len(runs) == 1 and self._code.device.is_cpu:
            # As wide as an address, so that a constant term becomes a displacement.
            indices = [f"(long)({coordinate})"]
        else:
            indices = self._code.unravel(coordinate, [extent for extent, _ in runs], role)
        parts = [
            index
            if same(stride, 1)
            else f"{index} * {self._code.number(stride, (self.pointer, group, n))}"
            for n, (index, (_, stride)) in enumerate(zip(indices, runs, strict=True))
            if not same(stride, 0)
        ]
        return f"({' + '.join(parts)})" if parts else "0"

    def offset(self, *coordinates: Coordinate) -> str:
        assert len(coordinates) == len(self._runs)
        parts = [self.along(group, coordinate) for group, coordinate in enumerate(coordinates)]
        return " + ".join(part for part in parts if part != "0") or "0"

    def lane_stride(self, width: int) -> Extent | None:
        """The distance between a vector's elements, if it is even. Vectors start at multiples."""
        runs = self._runs[-1] if self._runs else []
        if len(runs) > 1 and not multiple_of(runs[-1][0], width):
            return None
        return runs[-1][1] if runs else 0

    def contiguous(self, width: int) -> bool:
        stride = self.lane_stride(width)
        return stride is not None and same(stride, 1)

    def aligned(self, width: int) -> bool:
        """Whether every vector is contiguous and lies at a multiple of its size."""
        strides = [stride for runs in self._runs for _, stride in runs][:-1]
        return self.contiguous(width) and all(
            multiple_of(extent, width) for extent in (self.view.offset, *strides)
        )

    def load_at(self, offset: str, width: int = 1) -> str:
        """Like `load`, at an offset that the kernel worked out. Needs a `lane_stride`."""
        counting = self.view.storage.kind is Kind.COUNTING
        address = f"{self.pointer} + ({offset})"
        if self._image and width % 4 == 0 and self.aligned(4):
            image, start = self._image
            texels = [
                f"load_texel({image}, {start} + ({offset}) + {n})" for n in range(0, width, 4)
            ]
            return self._vector(texels, width)
        if width == 1 and counting:
            return f"(({self.type})({address}))"
        if width == 1 or (self.contiguous(width) and not counting):
            return ctype.load(self.view.dtype, address, width, self.aligned(width))
        stride = self.lane_stride(width)
        assert stride is not None
        places = range(1 if same(stride, 0) else width)
        step = self._code.number(stride, self.pointer)
        return self._vector([self.load_at(f"({offset}) + {n} * {step}") for n in places], width)

    def load_from(self, address: str, width: int) -> str:
        """An aligned vector at a pointer that the kernel moves by itself."""
        return ctype.load(self.view.dtype, address, width, aligned=True)

    def load(self, *coordinates: Coordinate, width: int = 1) -> str:
        """An expression for `width` elements along the last coordinate, all of them in range."""
        if width == 1 or self.lane_stride(width) is not None:
            return self.load_at(self.offset(*coordinates), width)
        return self._vector([self.load(*_lane(coordinates, n)) for n in range(width)], width)

    def store(self, value: str, *coordinates: Coordinate, width: int = 1) -> str:
        """Statements that write the variable `value`."""
        if width == 1 or self.contiguous(width):
            address = f"{self.pointer} + ({self.offset(*coordinates)})"
            return ctype.store(self.view.dtype, address, value, width, self.aligned(width))
        return " ".join(
            self.store(f"{value}.s{ctype.LANES[n]}", *_lane(coordinates, n)) for n in range(width)
        )

    def _vector(self, lanes: Sequence[str], width: int) -> str:
        return f"(({ctype.value_type(self.view.dtype, width)})({', '.join(lanes)}))"


def _lane(coordinates: Sequence[Coordinate], lane: int) -> tuple[Coordinate, ...]:
    return (*coordinates[:-1], f"({coordinates[-1]}) + {lane}")


class Formula:
    """A `Result` as a kernel computes it."""

    def __init__(self, code: Code, result: Result, groups: Sequence[tuple[int, ...]]) -> None:
        self._result = result
        self.operands = {name: code.read(view, *groups) for name, view in result.operands}

    def fetch(self, tag: str, *coordinates: Coordinate, width: int = 1) -> str:
        """Declares the operands, so that loads can start early."""
        return "\n".join(
            f"const {ctype.value_type(access.view.dtype, width)} {name}_{tag} = "
            f"{access.load(*coordinates, width=width)};"
            for name, access in self.operands.items()
        )

    def evaluate(self, tag: str, value: str, width: int) -> tuple[str, str]:
        """The statements that follow `fetch`, and the variable that they end in."""
        result = self._result
        names = {name: f"{name}_{tag}" for name in self.operands} | {OWN: "own_"}
        lines = [f"const {ctype.value_type(result.dtype, width)} own_ = {value};"] if value else []
        last = "own_"
        for step in result.assignments:
            last = names[step.name] = f"{step.name}_"
            kind, term = ctype.value_type(step.term.dtype, width), step.term
            arguments = [names[argument] for argument in step.arguments]
            if width == 1 or term.vector:
                lanes = [term.snippet.format(*arguments, T=kind)]
            else:
                scalar = ctype.value_type(term.dtype)
                each = ([f"{a}.s{n}" for a in arguments] for n in ctype.LANES[:width])
                lanes = [f"({scalar})({term.snippet.format(*lane, T=scalar)})" for lane in each]
            lines.append(f"const {kind} {last} = ({kind})({', '.join(lanes)});")
        return "\n".join(lines), last


class Output(Formula):
    """A `Result` as a kernel writes it."""

    def __init__(self, code: Code, result: Result, groups: Sequence[tuple[int, ...]]) -> None:
        super().__init__(code, result, groups)
        self.target = code.write(result.view, *groups)

    def store(self, value: str, *coordinates: Coordinate, width: int = 1) -> str:
        """A block that takes the kernel's `value` through the epilogue and writes it."""
        fetch = self.fetch("", *coordinates, width=width)
        return f"{{ {fetch}\n{self.finish('', value, *coordinates, width=width)} }}"

    def finish(self, tag: str, value: str, *coordinates: Coordinate, width: int = 1) -> str:
        """What `store` does after `fetch`."""
        statements, last = self.evaluate(tag, value, width)
        return f"{{ {statements}\n{self.target.store(last, *coordinates, width=width)} }}"


def lanes(extent: Extent, dtype: DType, device: DeviceInfo) -> int:
    """The widest vector that divides an extent. A GPU's holds twice as many halves as floats."""
    width = device.vector_width * (2 if dtype == FLOAT16 and not device.is_cpu else 1)
    while not multiple_of(extent, width):
        width //= 2
    return width


def worth_prefetching(view: View, device: DeviceInfo) -> bool:
    """Whether a CPU kernel should ask for a view early, as it outgrows the cores' caches."""
    return device.prefetch and view.footprint > 2 * device.cache_bytes


def image_choices(view: View, device: DeviceInfo) -> tuple[bool, ...]:
    """False, and True if vectors along the view's last axis can be read `through_image`."""
    if device.is_cpu or not device.image_texels or view.dtype not in (FLOAT16, FLOAT32):
        return (False,)
    whole_texels = multiple_of(view.shape[-1], 4) and multiple_of(view.storage.size, 4)
    if not (whole_texels and Access(Code(device), view, "", ()).aligned(4)):
        return (False,)
    return (False, True) if 0 < view.storage.size <= 4 * device.image_texels else (False,)


def map_launch(result: Result, device: DeviceInfo, image: bool = False) -> Launch:
    """A kernel that is all epilogue. It walks the target in memory order.

    With `image`, which all operands must allow, it reads them through images.
    """
    result = result.rearranged(lambda view: view.transposed(result.view.order))
    views = [result.view, *(view for _, view in result.operands)]
    # Vectors run along the innermost axes, as far out as every view can treat them as one.
    inner = result.view.rank
    while inner and all(
        len(merged_axes(view.shape[inner - 1 :], view.strides[inner - 1 :])) <= 1 for view in views
    ):
        inner -= 1
    rows, columns = product(result.view.shape[:inner]), product(result.view.shape[inner:])
    halves = not device.is_cpu and any(view.dtype == FLOAT16 for view in views)
    width = device.vector_width * (2 if halves and multiple_of(columns, 8) else 1)
    while width > max(1, typical(columns)):
        width //= 2
    # On a CPU an item is a run of vectors, whose place costs little even with extents as arguments.
    run = _MAP_RUN if device.is_cpu and typical(columns) >= 4 * width else 1
    code = Code(device, general=run > 1)
    # Neighbouring rows share the cache lines of a transposed operand, so an item goes down instead.
    transposed = device.is_cpu and inner and any(_is_transposed(v, inner - 1) for v in views)
    height, run = (_MAP_HEIGHT, 1) if transposed else (1, run)
    grid = (ceil_div(rows, height), ceil_div(columns, run * width))
    out = code.result(result, range(inner), range(inner, result.view.rank))
    for operand in out.operands.values():
        operand.through_image(image)
    return code.launch_items(
        "map",
        product(grid),
        height * min(run * width, typical(columns)),
        run=run,
        height=height,
        rows=rows,
        out=out,
        grid=code.unravel("item", grid),
        columns=code.number(columns),
        width=width,
        ragged=not multiple_of(columns, width),
    )


def _is_transposed(view: View, row_axis: int) -> bool:
    """Whether it is contiguous from row to row, and has a cache line or more between columns."""
    far = abs(typical(view.strides[-1])) * view.dtype.itemsize >= 64
    return far and same(view.strides[row_axis], 1)
