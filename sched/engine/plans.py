"""One engine's plans on one device."""

import importlib
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyopencl as cl
from attrs import evolve

from clsched.compiler import Options, Signature, compile_plan
from clsched.device import Device
from clsched.engine.inputs import check_shape
from clsched.errors import DeviceError, Error
from clsched.graph import Graph
from clsched.kernel import DeviceInfo
from clsched.log import log
from clsched.outcome import Outcome, fail_all, wake
from clsched.queues import Binding, Memory, Script
from clsched.turns import short_turns

type Shapes = tuple[tuple[int, ...], ...]

MAX_PLANS = 64
MAX_STAGES = 512
_MAX_BINDINGS = 256


class Case(NamedTuple):
    """What a request needs a binding for."""

    graph: Graph
    shapes: Shapes
    device_inputs: frozenset[str] = frozenset()
    device_outputs: frozenset[str] = frozenset()


def shapes_of(arrays: Mapping[str, Any]) -> Shapes:
    return tuple([array.shape for array in arrays.values()])


class Plans:
    """Compiles on demand, and forgets the plans that were used least recently."""

    def __init__(self, name: str, device: Device, info: DeviceInfo, options: Options) -> None:
        self.name = name
        self.device = device
        self.info = info
        self.options = options
        self.memory = device.part(Memory)
        self.compiled = 0
        self._stages = 0
        self._lock = threading.Lock()
        self._bindings: dict[Case, Binding] = {}
        self._scripts: OrderedDict[Script, object] = OrderedDict()
        self._classes: dict[object, list[Script]] = {}
        self._wanted: dict[Case, list[Outcome[Binding]]] = {}
        self._working = False
        self._refusal: Error | None = None

    def __len__(self) -> int:
        return len(self._scripts)

    def expect(self, stages: int) -> None:
        """Make room for a request of so many plans, or it would evict its own first ones."""
        self._stages = max(self._stages, stages)

    def find(self, case: Case, like: Case | None = None) -> Binding | None:
        """A binding, if that takes no compiling. Raises `InputError` for unfit shapes.

        With `like`, a plan of that case's size class is used, if it is right for these shapes too.
        """
        if binding := self._bindings.get(case):
            try:  # noqa: SIM105  `suppress` would take a twentieth of a request's time.
                self._scripts.move_to_end(binding.script)
            except KeyError:  # Another thread has just evicted it.
                pass
            return binding
        for spec, shape in zip(case.graph.inputs, case.shapes, strict=True):
            check_shape(spec, shape)
        key, values = _class_of(case)
        for script in [*self._classes.get(_class_of(like)[0] if like else key, ())]:
            if binding := self.bind(script, values):
                if not like:
                    self._remember(case, binding)
                return binding
        return None

    def bind(self, script: Script, values: Sequence[int]) -> Binding | None:
        """None if the script's guards reject these values of its variables."""
        if (sizes := script.plan.scope.bind(values)) is None:
            return None
        binding = script.bind(sizes)
        self.memory.admit(binding)
        return binding

    async def get(self, case: Case) -> Binding:
        """Compile on a worker thread, one case at a time, and once for all who ask."""
        outcome = Outcome[Binding]()
        with self._lock:
            self._check_open()
            self._wanted.setdefault(case, []).append(outcome)
            if not self._working:
                self._working = True
                self.device.workers.start(self._work)
        try:
            return await outcome.wait()
        finally:
            with self._lock:
                if outcome in (waiting := self._wanted.get(case, [])):
                    waiting.remove(outcome)

    @short_turns()
    def prepare(self, case: Case) -> Binding:
        """Find or compile a plan, and make it ready to run. Blocks."""
        if binding := self.find(case):
            return binding
        start = time.perf_counter()
        binding = self.compile(case, self.options)
        script = binding.script
        self.compiled += 1
        steps, seconds = len(script.plan.steps), time.perf_counter() - start
        log("info", "compiled", model=self.name, shapes=case.shapes, steps=steps, seconds=seconds)
        script.build(self.device)
        self._check_open()
        self.memory.give_back(self.memory.take(binding))
        with self._lock:
            if self._refusal:
                self.memory.retire(script)
            self._check_open()
            key = self._scripts[script] = _class_of(case)[0]
            self._classes.setdefault(key, []).append(script)
            while len(self._scripts) > MAX_PLANS + 2 * self._stages:
                log("info", "evicted a plan", model=self.name)
                self._forget([*self._scripts][0])  # noqa: RUF015  `find` reorders without the lock.
        self._remember(case, binding)
        return binding

    def compile(self, case: Case, options: Options) -> Binding:
        """A plan that is not kept, and has no programs yet. Blocks."""
        self._check_open()
        if case.device_outputs:
            importlib.import_module("pyopencl.array")  # Too slow for an event loop.
        options = evolve(
            options, device_inputs=case.device_inputs, device_outputs=case.device_outputs
        )
        plan = compile_plan(case.graph, case.shapes, self.info, options)
        binding = self.bind(Script(plan, self.info, case.device_outputs), _class_of(case)[1])
        assert binding is not None
        return binding

    def choose(self, choices: Mapping[str, str]) -> list[Script]:
        """Compile with other tuning choices from now on.

        Returns the plans that this outdates, for the caller to retire once their successors share
        the weights.
        """
        with self._lock:
            old, self.options = self.options.choices, evolve(self.options, choices=choices)
            outdated = [
                script
                for script in [*self._scripts]
                for key, candidates in script.plan.decisions.items()
                if choices.get(key, candidates[0]) != old.get(key, candidates[0])
            ]
            for script in dict.fromkeys(outdated):
                self._forget(script, retire=False)
        return outdated

    def close(self, refusal: Error) -> None:
        with self._lock:
            self._refusal = refusal
            waiting = [outcome for each in self._wanted.values() for outcome in each]
            self._wanted.clear()
            for script in [*self._scripts]:
                self._forget(script)
        fail_all(waiting, type(refusal)(*refusal.args))

    def _check_open(self) -> None:
        self.device.check()
        if self._refusal:
            raise type(self._refusal)(*self._refusal.args)

    def _work(self) -> None:
        while True:
            with self._lock:
                while self._wanted and not self._wanted[case := next(iter(self._wanted))]:
                    del self._wanted[case]
                if not self._wanted:
                    self._working = False
                    return
            try:
                result: Binding | Exception = self.prepare(case)
            except cl.Error as error:
                result = DeviceError(f"{self.device.name}: {error}")
            except Exception as error:
                result = error
            with self._lock:
                waiting = self._wanted.pop(case, [])
            if isinstance(result, Exception):
                fail_all(waiting, result)
            else:
                for outcome in waiting:
                    outcome.succeed(result)
                wake(waiting)

    def _remember(self, case: Case, binding: Binding) -> None:
        with self._lock:
            if binding.script in self._scripts:
                self._scripts.move_to_end(binding.script)
                if len(self._bindings) >= _MAX_BINDINGS:
                    del self._bindings[next(iter(self._bindings))]
                self._bindings[case] = binding

    def _forget(self, script: Script, *, retire: bool = True) -> None:
        key = self._scripts.pop(script)
        self._classes[key].remove(script)
        if not self._classes[key]:
            del self._classes[key]
        self._bindings = {c: b for c, b in self._bindings.items() if b.script is not script}
        if retire:
            self.memory.retire(script)


def _class_of(case: Case) -> tuple[object, tuple[int, ...]]:
    signature, values = Signature.of(case.graph, case.shapes)
    return (case.graph, signature, case.device_inputs, case.device_outputs), values
