"""The walk that graph-rewriting passes share."""

from collections import Counter
from collections.abc import Callable, Mapping

from clsched.errors import blame
from clsched.graph import Call, Value, ViewOp, calls_behind, label_calls

type Rule = Callable[[Call, Mapping[Value, int]], Value | None]
"""Given a call and how often each value is used: an equal of its first output, or None."""


def is_weight(value: Value) -> bool:
    """Whether a value is folded on the host. Views of large constants stay views."""
    if value.key is None:
        return False
    return value.data is not None or value.call is None or not isinstance(value.call.op, ViewOp)


def live_calls(outputs: Mapping[str, Value]) -> list[Call]:
    """The calls that a request has to run, each after those that it reads."""
    return calls_behind(outputs.values(), is_weight)


def rewrite(outputs: Mapping[str, Value], rule: Rule) -> dict[str, Value]:
    """Apply a rule once to each call, after its inputs have been rewritten."""
    calls = live_calls(outputs)
    uses = Counter(value for call in calls for value in call.inputs)
    uses.update(outputs.values())
    replaced: dict[Value, Value] = {}
    for call in calls:
        call.inputs = tuple(replaced.get(value, value) for value in call.inputs)
        with blame(call.label):
            new = rule(call, uses)
        if new is not None:
            label_calls((new,), call.label)
            replaced[call.outputs[0]] = new
            uses[new] += uses[call.outputs[0]]
    return {name: replaced.get(value, value) for name, value in outputs.items()}
