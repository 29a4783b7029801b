"""ONNX's operators whose output's length depends on the data."""

from clsched.ops.converter import BUILDERS
from clsched.ops.selection import Compress, NonZero
from clsched.ops.suppression import NonMaxSuppression
from clsched.ops.unique import Unique

BUILDERS.update(
    Compress=lambda node: Compress(node.get("axis")),
    NonMaxSuppression=lambda node: NonMaxSuppression(bool(node["center_point_box"])),
    NonZero=lambda _: NonZero(),
    Unique=lambda node: Unique(node.get("axis"), bool(node["sorted"])),
)
