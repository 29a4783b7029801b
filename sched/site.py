"""What an op sees while it is lowered: its operands' views, and ways to emit steps."""

from collections.abc import Callable, Mapping, Sequence

from attrs import define, evolve, field

from clsched.codegen import Code, image_choices, map_launch
from clsched.ctype import computed_dtype
from clsched.extent import Extent, Sym, typical
from clsched.formula import Assignment, Result, Term
from clsched.graph import Call, digest
from clsched.kernel import DeviceInfo, Launch
from clsched.plan import FAULT_WORDS, Download, HostCall, Step, Upload
from clsched.tensor import FLOAT16, INT32, Array, DType, Kind, Order, Shape, Storage, View


@define
class Draft:
    """A plan's steps in program order, before they have queues."""

    device: DeviceInfo
    choices: Mapping[str, str]
    half: bool
    steps: list[Step] = field(factory=list)
    weights: dict[Storage, Callable[[], Array] | Launch] = field(factory=dict)
    decisions: dict[str, tuple[str, ...]] = field(factory=dict)
    checks: list[Callable[..., str]] = field(factory=list)
    faults: Storage = field(factory=lambda: Storage(INT32, 0, Kind.ZEROED))
    host_made: set[Storage] = field(factory=set)
    """Inputs and results of host steps."""
    copies: dict[tuple[object, ...], View] = field(factory=dict)
    _transferred: set[Storage] = field(factory=set)
    _by_key: dict[bytes, Storage] = field(factory=dict)

    def weight(
        self,
        key: bytes,
        dtype: DType,
        size: Extent,
        source: Callable[[Storage], Callable[[], Array] | Launch],
    ) -> Storage:
        """The one storage of this plan for a key."""
        if key not in self._by_key:
            storage = self._by_key[key] = Storage(dtype, size, Kind.WEIGHT, key)
            self.weights[storage] = source(storage)
        return self._by_key[key]

    def table(self, contents: Array) -> View:
        key = digest(contents.dtype, contents.tobytes())
        storage = self.weight(key, contents.dtype, contents.size, lambda _: lambda: contents)
        return View.whole(storage, contents.shape)

    def decide(self, key: str, candidates: tuple[str, ...]) -> str:
        """The stored choice if it is among the candidates, or else the first."""
        self.decisions[key] = candidates
        choice = self.choices.get(key, "")
        return choice if choice in candidates else candidates[0]

    def need(self, storage: Storage, label: str, *, on_host: bool) -> None:
        """Transfer a finished storage if it was made on the other side."""
        if (storage in self.host_made) != on_host and storage not in self._transferred:
            self._transferred.add(storage)
            if storage.size != 0:
                self.steps.append(Step(Download(storage) if on_host else Upload(storage), label))


@define
class Site:
    """One call, with any elementwise users that were fused into it."""

    draft: Draft
    label: str
    inputs: Sequence[View]
    outputs: Sequence[View]
    """Write the first through `result` instead if the op takes an epilogue.

    An op that is not `placeable` may replace these with views of its own.
    """
    result: Result
    anchor: Call | None = None
    prologue: Result | None = None
    _decision: str | None = None

    @property
    def device(self) -> DeviceInfo:
        return self.draft.device

    @property
    def call(self) -> Call:
        assert self.anchor is not None
        return self.anchor

    @property
    def source(self) -> Result:
        """The first input as a formula. Its `view` only gives a shape and an order."""
        return self.prologue or copying(self.inputs[0], self.inputs[0])

    @property
    def half(self) -> bool:
        """Whether the operands of a product may be rounded to halves."""
        return self.draft.half or self.call.outputs[0].dtype == FLOAT16

    def code(self) -> Code:
        return Code(self.device)

    def emit(self, launch: Launch) -> None:
        for view in launch.reads:
            self.draft.need(view.storage, self.label, on_host=False)
        self.draft.steps.append(Step(launch, self.label, self._decision))

    def fill(self, result: Result, image: bool = False) -> None:
        """Emit a kernel that only evaluates the result's assignments."""
        if result.view.size != 0:
            self.emit(map_launch(result, self.device, image))

    def copy(self, source: View, target: View) -> None:
        """Copy, unless the source already lies there. Floats may change their stored width."""
        if not source.coincides(target):
            strided = source.rank == target.rank and not source.is_dense(source.order)
            reads = source.transposed(target.order) if strided else None
            options = image_choices(reads, self.device) if reads else (False,)
            image = self.choose(("copy", source.shape, source.strides, source.dtype), options)
            self.fill(copying(source, target), image)

    def arranged(self, view: View, order: Order | None = None, dtype: DType | None = None) -> View:
        """The view if it is dense in that order (row-major by default) and dtype, or a copy."""
        dtype = dtype or view.dtype
        if view.dtype == dtype and view.is_dense(order) and view.storage.kind is not Kind.COUNTING:
            return view
        return self.derived(
            view,
            ("arranged", order),
            dtype,
            view.shape,
            lambda target: map_launch(copying(view, target), self.device),
            order,
        )

    def derived(
        self,
        source: View,
        recipe: object,
        dtype: DType,
        shape: Shape,
        make: Callable[[View], Launch],
        order: Order | None = None,
    ) -> View:
        """A dense tensor that `make(target)` computes from `source` alone, as `recipe` names.

        It is made once for the plan or, if the source is a weight, once for all plans.
        """
        region = (*source.shape, *source.strides, source.offset, *shape)
        target = View.fresh(dtype, shape, order)
        if target.size == 0:
            return target
        if source.storage.key and not any(isinstance(extent, Sym) for extent in region):
            storage = self.draft.weight(
                digest(source.storage.key, region, recipe, dtype),
                dtype,
                target.size,
                lambda storage: make(evolve(target, storage=storage)),
            )
            return evolve(target, storage=storage)
        key = (source.storage, region, recipe, dtype)
        if key not in self.draft.copies:
            self.draft.copies[key] = target
            self.emit(make(target))
        return self.draft.copies[key]

    def table(self, contents: Array) -> View:
        """A constant that the op worked out."""
        return self.draft.table(contents)

    def on_host(self, view: View) -> bool:
        """Whether a host step can read the view without waiting for the device."""
        return view.storage in self.draft.host_made

    def host(self, call: HostCall) -> None:
        """Emit a host step. It cannot read weights: take those from `Value.array`."""
        reads = tuple(self._downloadable(view) for view in call.reads)
        for view in reads:
            self.draft.need(view.storage, self.label, on_host=True)
        self.draft.host_made.update(view.storage for view in call.writes)
        self.draft.steps.append(Step(evolve(call, reads=reads), self.label))

    def _downloadable(self, view: View) -> View:
        """A download takes a whole storage, whose other pieces may not be written yet."""
        if self.on_host(view) or (view.storage.kind is Kind.SCRATCH and not view.part):
            return view
        copy = View.fresh(view.dtype, view.shape)
        self.copy(view, copy)
        return copy

    def check(self, message: Callable[..., str]) -> View:
        """A cell for `report_fault(cell, value)`; `message(sizes, value)` words the error."""
        index = len(self.draft.checks)
        self.draft.checks.append(message)
        self.draft.faults.size += FAULT_WORDS
        cell = View(self.draft.faults, (FAULT_WORDS,), (1,), index * FAULT_WORDS)
        return cell.piece(self.draft.faults, index)

    def choose[V](self, problem: Sequence[object], variants: Sequence[V]) -> V:
        """The tuned variant for this problem and size class, or else the first.

        Variants are told apart by their repr. The steps emitted from now on count as its time.
        """
        if len(variants) == 1:
            return variants[0]
        self._decision = " ".join(map(_in_size_class, problem))
        named = {repr(variant): variant for variant in variants}
        return named[self.draft.decide(self._decision, tuple(named))]


def _in_size_class(item: object) -> str:
    if isinstance(item, tuple):
        return f"({','.join(map(_in_size_class, item))})"
    return f"~{typical(item)}" if isinstance(item, Sym) else str(item)


def copying(source: View, target: View) -> Result:
    dtype = computed_dtype(target.dtype)
    snippet = "{0}" if computed_dtype(source.dtype) == dtype else "convert_{T}({0})"
    term = Term(snippet, dtype, vector=True)
    operands = (("source", source.broadcast(target.shape)),)
    return Result(target, target.dtype, operands, (Assignment("copy", term, ("source",)),))
