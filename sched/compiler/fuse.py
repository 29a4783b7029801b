"""Groups elementwise calls with each other, and with the op that feeds or reads them."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from attrs import define

from clsched.compiler.rewrite import live_calls
from clsched.extent import same_shape
from clsched.graph import Call, Value

MAX_TERMS = 40
"""Bounds a kernel's source and its arguments, which OpenCL only promises 1 KB for."""


@define(eq=False)
class Group:
    """Calls that are lowered as one. Only the last one's outputs are stored."""

    anchor: Call | None
    tail: list[Call]
    """Elementwise calls in order: the anchor's epilogue, or a kernel of their own."""
    deferred: bool = False
    """Whether the tail is instead the prologue of its only reader, so that nothing is stored."""

    @property
    def calls(self) -> list[Call]:
        return [self.anchor, *self.tail] if self.anchor else self.tail

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.calls[-1].outputs


def fuse(outputs: Mapping[str, Value]) -> list[Group]:
    """The groups, each after those that it reads."""
    # Going backwards, a call joins a group that holds all its users, so no cycle can form.
    users: defaultdict[Value, set[Group | None]] = defaultdict(set)
    for value in outputs.values():
        users[value].add(None)
    groups: list[Group] = []
    uses = Counter(outputs.values())
    for call in reversed(live_calls(outputs)):
        uses.update(call.inputs)
        value = call.outputs[0]
        group = next(iter(users[value])) if len(users[value]) == 1 else None
        elementwise = call.op.term(call) is not None
        if group is None or not _can_join(call, group, elementwise):
            group = Group(None, [])
            groups.append(group)
        if elementwise:
            group.tail.insert(0, call)
        else:
            group.anchor = call
        for source in call.inputs:
            users[source].add(group if elementwise else None)
    readers = {g.anchor.inputs[0]: g for g in groups if g.anchor and g.anchor.op.takes_prologue}
    for group in groups:
        reader = readers.get(group.outputs[0])
        if reader and group.anchor is None and uses[group.outputs[0]] == 1:
            group.deferred = len(group.tail) + len(reader.tail) <= MAX_TERMS
    return groups[::-1]


def _can_join(call: Call, group: Group, elementwise: bool) -> bool:
    if elementwise:
        return len(group.tail) < MAX_TERMS
    return (
        call.op.takes_epilogue
        and group.anchor is None
        and same_shape(call.outputs[0].shape, group.outputs[0].shape)
    )
