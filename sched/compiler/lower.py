"""Turns groups into launches, host steps and transfers, in program order."""

from collections.abc import Callable, Mapping, Sequence

from clsched.compiler.fuse import Group
from clsched.compiler.layout import Layout
from clsched.compiler.options import Options
from clsched.compiler.rewrite import is_weight
from clsched.ctype import literal, stored_type
from clsched.errors import blame
from clsched.extent import same
from clsched.formula import OWN, Assignment, Result, Term
from clsched.graph import Value, ViewOp
from clsched.kernel import DeviceInfo
from clsched.site import Draft, Site
from clsched.tensor import Storage, View


def lower(
    groups: Sequence[Group],
    inputs: Mapping[str, Sequence[Value]],
    outputs: Mapping[str, Value],
    layout: Layout,
    device: DeviceInfo,
    options: Options,
) -> tuple[Draft, dict[str, tuple[Storage, ...]], dict[str, View]]:
    """The steps, and where the inputs' pieces and the outputs lie."""
    draft = Draft(device, options.choices, half=options.precision == "fp16")
    views = {x: View.fresh(x.dtype, x.shape) for pieces in inputs.values() for x in pieces}
    storages = {name: tuple(views[x].storage for x in pieces) for name, pieces in inputs.items()}
    taken = {view.storage for view in views.values()}
    draft.host_made.update(*(storages[n] for n in inputs if n not in options.device_inputs))

    def view_of(value: Value) -> View:
        if value not in views:
            assert value.key is not None
            weight = draft.weight(value.key, value.dtype, value.size, lambda _: value.array)
            views[value] = View.whole(weight, value.shape)
        return views[value]

    prologues: dict[Value, Result] = {}
    for group in groups:
        with blame(group.calls[0].label):
            placed = _lower_group(group, draft, view_of, layout, prologues)
        views.update(zip(group.outputs, placed, strict=True))

    delivered: dict[str, View] = {}
    for name, value in outputs.items():
        source, target = view_of(value), layout.outputs[name]
        stays = name in options.device_outputs
        if not stays and source.storage not in taken and _is_whole(source, target):
            target = View.whole(source.storage, source.shape)
        with blame(name):
            Site(draft, name, (), (), Result(target, value.dtype)).copy(source, target)
        if not stays:
            draft.need(target.storage, name, on_host=True)
        taken.add(target.storage)
        delivered[name] = target
    if draft.checks:
        draft.need(draft.faults, "checks", on_host=True)
    return draft, storages, delivered


def _is_whole(view: View, like: View) -> bool:
    """Whether an op that could not be steered has left its result as an output must be."""
    alone = view.storage.kind is like.storage.kind and same(view.storage.size, view.size)
    return (
        alone and view.dtype == like.dtype and view.coincides(View.whole(view.storage, view.shape))
    )


def _lower_group(
    group: Group,
    draft: Draft,
    view_of: Callable[[Value], View],
    layout: Layout,
    prologues: dict[Value, Result],
) -> Sequence[View]:
    """Emit the group's steps, and return where its outputs lie."""
    call, homes = group.anchor, [layout.homes[value] for value in group.outputs]
    for home in homes:
        stored_type(home.dtype)  # Refuses what no kernel could store.
    if all(view.size == 0 for view in homes):
        return homes
    inputs = [view_of(value) for value in call.inputs] if call else []
    result = _result(group, homes[0], view_of)
    site = Site(draft, group.calls[0].label, inputs, homes, result, call)
    if call and isinstance(call.op, ViewOp):
        view = call.op.view(inputs[0], homes[0].shape)
        if not view and inputs[0].storage.key:  # A weight is copied once, not for each request.
            view = call.op.view(site.arranged(inputs[0]), homes[0].shape)
        if view:
            return [view]
    if call:
        site.prologue = prologues.get(call.inputs[0]) if call.op.takes_prologue else None
        call.op.lower(site)
    elif group.deferred:
        prologues[group.outputs[0]] = result
    else:
        site.fill(result)
    return site.outputs


def _result(group: Group, home: View, view_of: Callable[[Value], View]) -> Result:
    """The group's elementwise calls as assignments."""
    own = group.calls[0].outputs[0]
    names = {own: OWN} if group.anchor else {}
    operands: list[tuple[str, View]] = []
    assignments: list[Assignment] = []
    for call in group.tail:
        for value in call.inputs:
            if value in names:
                continue
            names[value] = f"v{len(names)}"
            if is_weight(value) and value.size == 1:
                scalar = Term(literal(value.array()), value.dtype, vector=True)
                assignments.append(Assignment(names[value], scalar))
            else:
                operands.append((names[value], view_of(value).broadcast(home.shape)))
        term = call.op.term(call)
        assert term is not None
        name = names[call.outputs[0]] = f"v{len(names)}"
        assignments.append(Assignment(name, term, tuple(names[value] for value in call.inputs)))
    return Result(home, own.dtype, tuple(operands), tuple(assignments))
