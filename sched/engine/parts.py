"""Runs a large request as ranges of its rows, so that one's transfers overlap another's kernels.

It rests on the proof that lets requests be joined. Like that, it is prepared in the background.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from attrs import frozen

from clsched.compiler import Signature
from clsched.compiler.rows import Unproven, prove
from clsched.compiler.widen import with_free_rows
from clsched.dispatch import Request
from clsched.engine.batching import Batcher
from clsched.engine.plans import Case
from clsched.errors import Error
from clsched.log import log
from clsched.queues import Binding

_PART_BYTES = 3 << 20
"""A part that transfers less gains less than its launches cost."""
_MOST_PARTS = 4
_PATIENCE = 3
"""Requests of one shape before it is worth another plan."""
_REMEMBERED = 256


@frozen
class Division:
    cases: tuple[Case, ...]
    axes: Mapping[str, int | None]
    """Where each output has the rows."""


class Divider:
    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher
        self._plans = batcher.plans
        self._known: dict[Case, Division | int | None] = {}
        """A count of requests until it is decided, and then None for one that stays whole."""

    def divided(self, whole: Request, case: Case) -> tuple[list[Request], dict[str, Any]] | None:
        """Requests for the parts, and the outputs that they fill. None if that is not ready."""
        known = self._known.get(case, 0)
        if isinstance(known, int):
            self._remember(case, known + 1)
            if known + 1 >= _PATIENCE:
                self._batcher.soon(partial(self.prepare, case, whole.binding))
        if not isinstance(known, Division):
            return None
        bindings = [binding for part in known.cases if (binding := self._plans.find(part))]
        if len(bindings) < len(known.cases):  # Evicted.
            self._remember(case, 0)
            return None
        shapes, views = whole.binding.output_shapes, whole.binding.script.plan.outputs
        outputs = {name: np.empty(shape, views[name].dtype) for name, shape in shapes.items()}
        edges = [0, *itertools.accumulate(part.shapes[0][0] for part in known.cases)]
        requests = []
        for binding, (start, stop) in zip(bindings, itertools.pairwise(edges), strict=True):
            inputs = {name: array[start:stop] for name, array in whole.inputs.items()}
            request = Request(whole.tenant, binding, inputs, whole.priority)
            request.counted, request.targets = not start, {}
            for name, axis in known.axes.items():
                if axis is not None:
                    each = shapes[name][axis] // edges[-1]
                    rows = (*(slice(None),) * axis, slice(start * each, stop * each))
                    request.targets[name] = outputs[name][rows]
                elif not start:
                    request.targets[name] = outputs[name]
            requests.append(request)
        return requests, outputs

    def prepare(self, case: Case, whole: Binding) -> list[Case]:
        """The distinct cases of the parts, with their plans made. Blocks."""
        try:
            division = self._division(case, whole)
            cases = list(dict.fromkeys(division.cases))
            for part in cases:
                self._plans.prepare(part)
        except (Unproven, Error) as error:
            log("debug", "request stays whole", model=self._plans.name, reason=str(error))
            self._remember(case, None)
            return []
        self._remember(case, division)
        return cases

    def _division(self, case: Case, whole: Binding) -> Division:
        plans = self._plans
        if plans.info.is_cpu or plans.options.queues == 1 or whole.script.calls_user:
            raise Unproven("its transfers cannot overlap its kernels")
        if case.device_inputs or case.device_outputs:
            raise Unproven("some of its arrays stay on the device")
        graph = with_free_rows(case.graph)
        rows = case.shapes[0][0]
        count = min(_MOST_PARTS, rows // 2, sum(whole.transfer_bytes) // _PART_BYTES)
        if count < 2 or any(shape[0] != rows for shape in case.shapes):
            raise Unproven("it has too few rows or bytes")
        sizes = [(rows + n) // count for n in range(count)]
        proof, (_, (_, *others)) = prove(graph, case.shapes), Signature.of(graph, case.shapes)
        if not all(proof.scope.bind([size, *others]) for size in sizes):
            raise Unproven("the model takes another course for another size of batch")
        shapes = (tuple((size, *shape[1:]) for shape in case.shapes) for size in sizes)
        return Division(tuple(Case(graph, each) for each in shapes), proof.axes)

    def _remember(self, case: Case, known: Division | int | None) -> None:
        if len(self._known) >= _REMEMBERED:
            self._known = {}
        self._known[case] = known
