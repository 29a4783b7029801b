"""Launches, the facts about a device that shape them, and the rendering of their source."""

import functools
import hashlib
import math
from collections.abc import Iterable, Mapping
from importlib.resources import files
from typing import Any, Literal

import jinja2
from attrs import frozen

from clsched.bands import Bands
from clsched.extent import Extent, Sym, typical
from clsched.tensor import Storage, View

CHAIN_THREADS = 256


@frozen
class DeviceInfo:
    """All that the compiler knows about a device. The defaults describe a modest GPU."""

    name: str = "generic"
    kind: Literal["cpu", "gpu"] = "gpu"
    compute_units: int = 16
    max_threads: int = 256
    """Work-items in a work-group."""
    local_bytes: int = 32768
    """The largest `local` array that a kernel can declare."""
    vector_width: int = 4
    """Floats in a SIMD register on a CPU, or in one wide load on a GPU."""
    cache_bytes: int = 1 << 20
    fp64: bool = False
    image_texels: int = 0
    """How many texels an image over a buffer may have; 0 without images."""
    prefetch: bool = False
    """Whether the compiler has __builtin_prefetch. OpenCL's own compiles to nothing on CPUs."""
    pairs: bool = False
    """Whether the compiler multiplies pairs of shorts with AVX2's vpmaddwd."""
    ptx: int = 0
    """NVIDIA's compute capability times ten where inline PTX may be used (80 and up), else 0."""
    concurrent_writes: bool = False
    """Whether queues may write disjoint elements of one buffer at once. OpenCL does not say so."""

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def vector_registers(self) -> int:
        """A CPU's. AVX has 16. AVX-512 and NEON, whose vectors are wider and narrower, have 32."""
        return 16 if self.vector_width == 8 else 32

    @property
    def chains(self) -> bool:
        """Whether work-groups may wait for each other. Only where that has been tested."""
        return self.ptx == 90

    @property
    def launch_seconds(self) -> float:
        """Host time to enqueue one kernel."""
        return 4e-6 if self.is_cpu else 9e-6


@frozen(eq=False)
class Launch:
    """`tiles` work-groups of `threads` work-items, in one dimension.

    `body` computes one tile. It sees `tile`, `thread`, `scratch` (`local_bytes` of local memory)
    and the `parameters`, so it runs the same under its own entry point and within a chain.
    An argument is a storage, bound as its buffer, or an extent, bound as a 32-bit int.
    """

    family: str
    body: str
    parameters: tuple[str, ...]
    arguments: tuple[Storage | Extent, ...]
    tiles: Extent
    threads: int
    reads: tuple[View, ...]
    writes: tuple[View, ...]
    local_bytes: int = 0
    flops: Extent = 0
    definitions: str = ""
    """Source at file scope that the body needs."""
    attributes: str = ""
    """Qualifiers of the entry point, beside its work-group size."""
    images: frozenset[int] = frozenset()
    """The positions of the arguments that are bound as read-only RGBA images over their buffer."""
    resident: int = 0
    """If set, NVIDIA's compiler leaves registers for this many work-groups on a compute unit."""
    chainable: bool = True
    """False if the body asks OpenCL for its place in the grid, or needs many registers."""
    stages: tuple[Stage, ...] = ()
    """If this is a chain, what it runs. Its `reads` and `writes` are all of theirs."""
    sparse: bool = False
    """Whether it takes no more elements from each of `reads` than it writes, as a gather does."""
    bands: Bands | None = None
    """On a CPU, how its tiles move down images."""
    labels: tuple[str, ...] = ()
    """If this is a pipeline, the labels of the steps that it stands for."""

    @functools.cached_property
    def name(self) -> str:
        """The entry point. Launches with the same name have the same source."""
        source = (self.body, self.parameters, self.threads, self.local_bytes)
        text = repr((source, self.definitions, self.attributes, self.resident))
        return f"{self.family}_{hashlib.blake2b(text.encode(), digest_size=10).hexdigest()}"

    @property
    def parameter_types(self) -> list[str]:
        """As casts spell them, for callers of the body."""
        return [each.rpartition(" ")[0].removesuffix(" restrict") for each in self.parameters]

    def seconds(self, device: DeviceInfo) -> float:
        """A rough duration, good enough to rank branches and to cut a plan into slices."""
        if self.stages:
            return sum(stage.launch.seconds(device) for stage in self.stages)
        flops_a_unit, bytes_a_unit = 1e10 * device.vector_width if device.is_cpu else 1e11, 2e10
        if device.ptx:
            flops_a_unit = 2e12
        most = max(typical(view.size) for view in self.writes) if self.sparse else math.inf
        moved = sum(
            min(view.footprint, most * view.dtype.itemsize) for view in (*self.reads, *self.writes)
        )
        units = max(1, min(device.compute_units, typical(self.tiles)))
        return 3e-6 + max(typical(self.flops) / flops_a_unit, moved / bytes_a_unit) / units


@frozen(eq=False)
class Stage:
    """A launch within a chain. It is ordered only after its `waits`, which are earlier stages."""

    launch: Launch
    label: str
    waits: tuple[int, ...]


@jinja2.pass_context
def _finalize(context: jinja2.runtime.Context, value: object) -> object:
    """Print a varying extent as a kernel parameter."""
    return context["code"].number(value) if isinstance(value, Sym) else value


@functools.cache
def templates() -> jinja2.Environment:
    folder = files("clsched.kernels")
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: folder.joinpath(name).read_text("utf-8")),
        undefined=jinja2.StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals["names"] = lambda prefix, items: [f"{prefix}{n}" for n in range(len(items))]
    return environment


def render(template: str, context: Mapping[str, Any]) -> str:
    """Fill in a file of kernels/."""
    return templates().get_template(template).render(context)


def program_source(launches: Iterable[Launch], device: DeviceInfo) -> str:
    """One program with an entry point for each distinct launch."""
    distinct = {launch.name: launch for launch in launches}.values()
    chains = () if device.is_cpu else distinct  # A CPU's have their bodies in `definitions`.
    stages = {s.launch.name: s.launch for launch in chains for s in launch.stages}.values()
    context = {
        "launches": distinct,
        "stages": stages,
        "chain_threads": CHAIN_THREADS,
        "definitions": dict.fromkeys(launch.definitions for launch in (*distinct, *stages)),
        "device": device,
    }
    return render("program.cl", context)
