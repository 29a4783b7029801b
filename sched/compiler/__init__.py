"""Compiling is pure: a graph, input shapes, device facts and tuning choices in, a plan out."""

from collections.abc import Sequence

from attrs import evolve

from clsched.compiler.chain import chain_steps
from clsched.compiler.cpu_chain import chain_on_cpu
from clsched.compiler.fold import fold
from clsched.compiler.fuse import fuse
from clsched.compiler.hazards import add_waits, dependencies
from clsched.compiler.layout import choose_layout
from clsched.compiler.lower import lower
from clsched.compiler.memory import share_buffers
from clsched.compiler.options import Options
from clsched.compiler.patterns import recognise
from clsched.compiler.pieces import in_pieces, piece_by_piece
from clsched.compiler.pipelines import pipelined
from clsched.compiler.signature import Signature
from clsched.compiler.streams import assign_queues
from clsched.compiler.trace import check_output, trace
from clsched.errors import InputError, ShapeError
from clsched.extent import Scope
from clsched.graph import Graph, Value
from clsched.kernel import DeviceInfo
from clsched.plan import UPLOAD_QUEUE, Plan, device_regions
from clsched.tensor import TensorType

__all__ = ["Options", "Signature", "compile_plan", "simplified", "traced_for"]


def simplified(graph: Graph, inputs: dict[str, Value]) -> dict[str, Value]:
    """The graph's outputs as primitive calls, after the passes that know no device."""
    try:
        return recognise(fold(trace(graph, inputs)))
    except ShapeError as error:
        fixed = (
            s.shape is not None and all(isinstance(d, int) for d in s.shape) for s in graph.inputs
        )
        if all(fixed):
            raise
        shapes = ", ".join(f"{name!r} {value.shape}" for name, value in inputs.items())
        raise InputError(f"the input shapes {shapes} do not suit {error}") from error


def traced_for(
    graph: Graph, shapes: Sequence[Sequence[int]]
) -> tuple[Scope, dict[str, Value], dict[str, Value]]:
    """The inputs and the simplified outputs.

    Exporters name each input's extents apart, and work one extent out in several ways. A first
    trace shows which must be equal, and the passes of a second can rely on that.
    """
    signature, values = Signature.of(graph, shapes)
    scope, inputs = signature.inputs(graph, values)
    outputs = simplified(graph, inputs)
    if scope.unify():
        inputs = {
            name: evolve(x, type=TensorType(x.dtype, map(scope.resolved, x.shape)))
            for name, x in inputs.items()
        }
        outputs = simplified(graph, inputs)
    return scope, inputs, outputs


def compile_plan(
    graph: Graph, shapes: Sequence[Sequence[int]], device: DeviceInfo, options: Options
) -> Plan:
    """A plan for these shapes of `graph.inputs`, and for others of their `Signature`.

    Raises `Undecided` if the graph must be split first.
    """
    scope, inputs, outputs = traced_for(graph, shapes)
    for spec in graph.outputs:
        check_output(spec, outputs[spec.name].dtype)
    uploaded = {name: x for name, x in inputs.items() if name not in options.device_inputs}
    parted, outputs = in_pieces(uploaded, outputs, device)
    sources = {name: parted.get(name, [x]) for name, x in inputs.items()}
    groups = fuse(outputs)
    layout = choose_layout(groups, outputs, options.precision)
    draft, input_storages, output_views = lower(groups, sources, outputs, layout, device, options)
    steps, chained = assign_queues(draft, options.queues)
    pieces = [storage for name in parted for storage in input_storages[name]]
    if pieces:
        steps = piece_by_piece(steps, pieces, 0 if options.queues == 1 else UPLOAD_QUEUE, device)
    brought = {input_storages[name][0] for name in options.device_inputs}
    brought |= {output_views[name].storage for name in options.device_outputs}
    if chained and device.is_cpu:
        steps = pipelined(steps, brought, device)
    steps, clocks = add_waits(steps, dependencies(steps, device))
    # A chain may write a buffer and one inside it, which OpenCL leaves undefined.
    buffers, nests = share_buffers(steps, clocks, brought, nest=device.concurrent_writes)
    if chained:
        leaders = {storage: sharers[0] for sharers in buffers for storage in sharers}
        if device.is_cpu:
            steps, counters = chain_on_cpu(steps, leaders, draft)
        else:
            steps, counters = chain_steps(steps, leaders, device, uploads_apart=bool(pieces))
        steps, _ = add_waits(steps, dependencies(steps, device))
        buffers += tuple((storage,) for storage in counters)
    return Plan(
        steps=tuple(steps),
        inputs=input_storages,
        outputs=output_views,
        buffers=buffers,
        nests=nests,
        weights=draft.weights,
        faults=draft.faults if draft.checks else None,
        checks=tuple(draft.checks),
        decisions=draft.decisions,
        element_counts=tuple({view.size for s in steps for view in device_regions(s.action)}),
        scope=scope,
    )
