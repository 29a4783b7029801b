"""The ops that graphs are built from."""

from clsched.ops.addressing import Addressing
from clsched.ops.attention import Attention
from clsched.ops.conv import BatchNorm, Conv
from clsched.ops.conv_transpose import ConvTranspose
from clsched.ops.cumulative import Cumulative
from clsched.ops.custom import HostStep, Kernel
from clsched.ops.einsum import Einsum
from clsched.ops.elementwise import BitCast, Cast, Elementwise
from clsched.ops.gather import Gather, LoopGather
from clsched.ops.matmul import LoopBatchMatMul, MatMul
from clsched.ops.norm import Normalize
from clsched.ops.pad import Pad
from clsched.ops.pool import Pool
from clsched.ops.reduce import ArgReduce, Reduce
from clsched.ops.selection import Compress, NonZero
from clsched.ops.softmax import Softmax
from clsched.ops.suppression import NonMaxSuppression
from clsched.ops.top_k import TopK
from clsched.ops.unique import Unique
from clsched.ops.views import Concat, Crop, Expand, Reshape, Slice, Transpose
from clsched.ops.weights import ConvertConvWeights, WeightLayout
from clsched.tensor import TensorType

__all__ = [
    "Addressing",
    "ArgReduce",
    "Attention",
    "BatchNorm",
    "BitCast",
    "Cast",
    "Compress",
    "Concat",
    "Conv",
    "ConvTranspose",
    "ConvertConvWeights",
    "Crop",
    "Cumulative",
    "Einsum",
    "Elementwise",
    "Expand",
    "Gather",
    "HostStep",
    "Kernel",
    "LoopBatchMatMul",
    "LoopGather",
    "MatMul",
    "NonMaxSuppression",
    "NonZero",
    "Normalize",
    "Pad",
    "Pool",
    "Reduce",
    "Reshape",
    "Slice",
    "Softmax",
    "TensorType",
    "TopK",
    "Transpose",
    "Unique",
    "WeightLayout",
]
