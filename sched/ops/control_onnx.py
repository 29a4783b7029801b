"""ONNX's control flow, sequences and optionals."""

from clsched.errors import ModelError
from clsched.ops import sequences
from clsched.ops.control import If, Loop, Scan, SequenceMap
from clsched.ops.converter import BUILDERS, OnnxNode


def _scan(node: OnnxNode) -> Scan:
    body, captures, scanned = node["body"], node["captures"], node["num_scan_inputs"]
    states = len(body.inputs) - captures - scanned
    if scanned < 1 or not 0 <= states <= len(body.outputs):
        raise ModelError(f"its body does not suit {scanned} scanned inputs")

    def walks(side: str, count: int) -> tuple[tuple[int, bool], ...]:
        axes, back = (node.get(f"scan_{side}_{x}") or (0,) * count for x in ("axes", "directions"))
        return tuple(zip(axes, map(bool, back), strict=True))

    stacked = len(body.outputs) - states
    return Scan(body, walks("input", scanned), walks("output", stacked), captures)


BUILDERS.update(
    If=lambda node: If(node["then_branch"], node["else_branch"]),
    Loop=lambda node: Loop(node["body"], node["captures"]),
    Scan=_scan,
    SequenceMap=lambda node: SequenceMap(node["body"], node["captures"]),
    Identity=lambda _: sequences.Identity(),
    Optional=lambda _: sequences.Identity(),
    OptionalGetElement=lambda _: sequences.OptionalGetElement(),
    OptionalHasElement=lambda _: sequences.OptionalHasElement(),
    SequenceAt=lambda _: sequences.SequenceAt(),
    SequenceConstruct=lambda _: sequences.SequenceConstruct(),
    SequenceEmpty=lambda _: sequences.SequenceConstruct(),
    SequenceErase=lambda _: sequences.SequenceErase(),
    SequenceInsert=lambda _: sequences.SequenceInsert(),
    SequenceLength=lambda _: sequences.SequenceLength(),
    SplitToSequence=lambda node: sequences.SplitToSequence(node["axis"], bool(node["keepdims"])),
    ConcatFromSequence=lambda node: sequences.ConcatFromSequence(
        node["axis"], bool(node["new_axis"])
    ),
)
