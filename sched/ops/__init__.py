"""The ops that graphs are built from."""

from clsched.ops.conv import BatchNorm, Conv
from clsched.ops.conv_transpose import ConvTranspose
from clsched.ops.elementwise import Cast, Elementwise
from clsched.ops.matmul import MatMul
from clsched.ops.pool import Pool
from clsched.ops.reduce import Reduce
from clsched.ops.views import Concat, Crop, Expand, Reshape, Slice, Transpose
from clsched.ops.weights import ConvertConvWeights, WeightLayout

__all__ = [
    "BatchNorm",
    "Cast",
    "Concat",
    "Conv",
    "ConvTranspose",
    "ConvertConvWeights",
    "Crop",
    "Elementwise",
    "Expand",
    "MatMul",
    "Pool",
    "Reduce",
    "Reshape",
    "Slice",
    "Transpose",
    "WeightLayout",
]
