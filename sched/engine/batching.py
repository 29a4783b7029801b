"""Joins concurrent requests. None waits for a proof or a plan: those come in the background."""

import threading
from collections.abc import Callable, Sequence
from functools import partial

from clsched.compiler import Signature
from clsched.compiler.rows import Proof, Unproven, prove
from clsched.compiler.widen import widened, with_free_rows
from clsched.dispatch import Request
from clsched.engine.plans import Case, Plans, Shapes
from clsched.errors import Error
from clsched.extent import size_class
from clsched.graph import Graph
from clsched.log import log
from clsched.queues import Binding
from clsched.turns import short_turns

DEFAULT_ROWS = 32
_DEFAULT_SECONDS = 1.0
"""By default a slow model gets smaller batches, which would gain little and take much memory."""
_REMEMBERED = 256
_OTHER_COURSE = "the model takes another course for another size of batch"


class Batcher:
    def __init__(self, graph: Graph, plans: Plans, max_batch: int | None) -> None:
        self.plans = plans
        self.max_batch = max_batch
        self.graph = graph
        self.refusal = "max_batch is 1" if max_batch == 1 else None
        """Why no requests are joined, whatever their shapes."""
        try:
            self.graph = with_free_rows(graph)
            self._widened = widened(graph)
        except Unproven as unproven:
            self.refusal = str(unproven)
        self._seats: dict[Shapes, tuple[Merger | None, int]] = {}
        self._mergers: dict[Shapes, Merger] = {}
        self._verdicts: dict[Signature, Proof | str] = {}
        self._lock = threading.Lock()
        self._busy = threading.Lock()

    def seat(self, request: Request, shapes: Shapes) -> None:
        """Say with which others a request may be joined."""
        if not self.refusal:
            seat = self._seats.get(shapes) or self._new_seat(shapes, request.binding)
            request.merger, request.rows = seat

    def merger(self, shapes: Shapes, alone: Binding) -> Merger:
        """Raises `Unproven` if such a request is never joined with others."""
        if self.refusal:
            raise Unproven(self.refusal)
        if len({shape[0] for shape in shapes}) > 1 or not shapes[0][0]:
            raise Unproven("the inputs' first axes are empty or differ in length")
        row = tuple(shape[1:] for shape in shapes)
        with self._lock:
            if row not in self._mergers:
                affordable = int(_DEFAULT_SECONDS * shapes[0][0] / max(alone.script.seconds, 1e-6))
                most = self.max_batch or min(DEFAULT_ROWS, max(2, size_class(affordable + 1) // 2))
                _remember(self._mergers, row, Merger(self, row, most))
            return self._mergers[row]

    def known_verdict(self, shapes: Shapes) -> Proof | str | None:
        signature, values = Signature.of(self.graph, shapes)
        verdict = self._verdicts.get(signature)
        return None if isinstance(verdict, Proof) and not verdict.scope.bind(values) else verdict

    def verdict(self, shapes: Shapes) -> Proof | str:
        """The proof, or why there is none. Blocks."""
        if verdict := self.known_verdict(shapes):
            return verdict
        try:
            verdict = self._prove(shapes)
        except Unproven as unproven:
            verdict = str(unproven)
            log("info", "requests are not batched", model=self.plans.name, reason=verdict)
        with self._lock:
            _remember(self._verdicts, Signature.of(self.graph, shapes)[0], verdict)
        return verdict

    def close(self) -> None:
        """The mergers refer back to this, which would keep the model's weights alive."""
        with self._lock:
            self.refusal = "the engine was closed"
            self._seats.clear()
            self._mergers.clear()

    def soon(self, job: Callable[[], object]) -> None:
        """Start a job unless one is running. If it still matters, it will be asked for again."""

        def run() -> None:
            try:
                job()
            finally:
                self._busy.release()

        if self._busy.acquire(blocking=False):
            self.plans.device.workers.start(run)

    @short_turns()
    def _prove(self, shapes: Shapes) -> Proof:
        """A model that computes with the size of its batch may yet take requests of one row."""
        _, (_, *others) = Signature.of(self.graph, shapes)
        try:
            proof = prove(self.graph, shapes)
            if not (proof.scope.bind([3, *others]) or proof.scope.bind([4, *others])):
                raise Unproven(_OTHER_COURSE)
            return proof
        except Unproven as unproven:
            try:
                return prove(self._widened, shapes)
            except Unproven:
                raise unproven from None

    def _new_seat(self, shapes: Shapes, alone: Binding) -> tuple[Merger | None, int]:
        try:
            merger, rows = self.merger(shapes, alone), shapes[0][0]
            seat = (merger if rows < merger.most else None), rows
        except Unproven:
            seat = None, 1
        with self._lock:
            _remember(self._seats, shapes, seat)
        return seat


class Merger:
    """Joins the requests whose rows have certain shapes."""

    def __init__(self, batcher: Batcher, row: Shapes, most: int) -> None:
        self.most = most
        """The most rows in a batch."""
        self._batcher = batcher
        self._row = row
        self._verdict: Proof | str | None = None
        self._covered: dict[int, bool] = {}
        self._borrowed: dict[int, Binding] = {}

    def case(self, rows: int) -> Case:
        proven = self._verdict if isinstance(self._verdict, Proof) else self._batcher
        return Case(proven.graph, tuple((rows, *shape) for shape in self._row))

    def classes(self) -> list[int]:
        """The largest batch of each size class, in rising order."""
        return [min(2 << power, self.most) for power in range((self.most - 1).bit_length())]

    def require(self, rows: int) -> None:
        """Raises `Unproven` unless requests of so many rows can be joined. Blocks."""
        self._verdict = self._verdict or self._batcher.verdict(self.case(2).shapes)
        if isinstance(self._verdict, str):
            raise Unproven(self._verdict)
        if 2 * rows > self.most:
            raise Unproven(f"a batch has at most {self.most} rows")
        if not (self._admits(rows) and self._covers(2 * rows)):
            raise Unproven(_OTHER_COURSE)

    def prepare(self, rows: int) -> None:
        """Have a plan for so many rows, or else settle for fewer. Blocks."""
        self._verdict = self._verdict or self._batcher.verdict(self.case(2).shapes)
        try:
            if self._covers(rows):
                self._batcher.plans.prepare(self.case(rows))
                return
        except Error as error:
            log("info", "batch refused", model=self._batcher.plans.name, rows=rows, why=str(error))
        self.most = min(self.most, size_class(rows) // 2)

    def limit(self, wanted: int) -> int:
        wanted = min(wanted, self.most)
        self._verdict = self._verdict or self._batcher.known_verdict(self.case(2).shapes)
        if isinstance(self._verdict, str) or wanted < 2:
            return 0
        if self._own(wanted):
            return wanted
        self._batcher.soon(partial(self.prepare, wanted))
        smaller = [rows for rows in reversed(self.classes()) if rows < wanted]
        return next((rows for rows in (wanted, *smaller) if self._binding(rows)), 0)

    def bind(self, rows: Sequence[int]) -> Binding | None:
        return self._binding(sum(rows)) if all(map(self._admits, set(rows))) else None

    def axis(self, output: str) -> int | None:
        assert isinstance(self._verdict, Proof)
        return self._verdict.axes[output]

    def _admits(self, rows: int) -> bool:
        """Whether a request of so many rows gets in a batch what it would get alone."""
        direct = isinstance(self._verdict, Proof) and self._verdict.graph is self._batcher.graph
        return self._covers(rows) and (direct or rows == 1)

    def _covers(self, rows: int) -> bool:
        if not isinstance(self._verdict, Proof):
            return False
        if rows not in self._covered:
            _, (_, *others) = Signature.of(self._batcher.graph, self.case(2).shapes)
            self._covered[rows] = bool(self._verdict.scope.bind([rows, *others]))
        return self._covered[rows]

    def _own(self, rows: int, like: int | None = None) -> Binding | None:
        try:
            found = self._batcher.plans.find(self.case(rows), self.case(like) if like else None)
        except Error:
            return None
        return found if self._covers(rows) else None

    def _binding(self, rows: int) -> Binding | None:
        """Until a size class has a plan, that of a larger one will do."""
        if binding := self._own(rows):
            self._borrowed.pop(rows, None)
            return binding
        if (binding := self._borrowed.pop(rows, None)) is None or binding.script.retired:
            larger = (self._own(rows, like) for like in self.classes() if like > rows)
            binding = next(filter(None, larger), None)
        if binding:
            self._borrowed[rows] = binding
        return binding


def _remember[K, V](memo: dict[K, V], key: K, value: V) -> None:
    if len(memo) >= _REMEMBERED:
        del memo[next(iter(memo))]
    memo[key] = value
