"""Seeded random graphs over the core ops. All their tensors have four axes, of any extents."""

import numpy as np

from clsched import ops
from clsched.builder import GraphBuilder, Traced
from clsched.extent import Scope, Sym, product, traced
from clsched.graph import Value, constant
from clsched.ops.addressing import Addressing
from clsched.ops.custom import HostStep, Kernel
from clsched.ops.elementwise import apply
from clsched.ops.gather import Gather, LoopGather
from clsched.ops.softmax import Softmax
from clsched.ops.views import Take
from clsched.tensor import TensorType
from support import normal

SIZES = ({"n": 3, "w": 5}, {"n": 4, "w": 7}, {"n": 1, "w": 2})
"""The first two are of one size class, so a plan may serve both."""
_LARGEST = 2000
_TABLE_ROWS = 6


class Halve(Kernel):
    def __init__(self):
        source = """
        kernel void halve(global const float* x, global float* y, int count) {
            const int i = get_global_id(0);
            if (i < count) y[i] = x[i] / 2;
        }"""
        super().__init__(source, "halve", group_size=32)

    def reference(self, x):
        return [x / 2]


class RandomGraph:
    def __init__(self, seed, moves):
        self._rng = np.random.default_rng(seed)
        self._builder = GraphBuilder(f"random {seed}")
        self._values = {}
        self._unused = {}
        scope = Scope()
        self._extents = {name: scope.variable(value) for name, value in SIZES[0].items()}
        channels, height = self._pick(1, 3, 4, 8, 16), self._pick(1, 3, 4)
        width = self._pick("w", 4, 5)
        self._tensors = [
            self._input(f"x{number}", ("n", channels, height, width), np.float32)
            for number in range(self._pick(1, 2, 3))
        ]
        self._indices = self._input("indices", (3,), np.int64)
        for _ in range(moves):
            small = [t for t in self._tensors if traced(self._values[t].size) < _LARGEST]
            source = self._pick(*self._pick(small, small[-2:]))
            self._tensors.append(self._pick(*self._MOVES)(self, source))
        ends = [tensor for tensor in self._tensors if tensor in self._unused]
        for number, tensor in enumerate([*ends, self._pick(*self._tensors)]):
            self._builder.output(f"y{number}", tensor)
        self.graph = self._builder.build(**SIZES[0])

    def inputs(self, sizes):
        def drawn(spec):
            shape = [sizes.get(dim, dim) for dim in spec.shape]
            if spec.name == "indices":
                return self._rng.integers(-_TABLE_ROWS, _TABLE_ROWS, shape)
            return normal(self._rng, *shape)

        return {spec.name: drawn(spec) for spec in self.graph.inputs}

    def _pick(self, *options):
        return options[self._rng.integers(len(options))]

    def _weights(self, *shape):
        return normal(self._rng, *shape) / np.float32(np.sqrt(np.prod(shape[1:])))

    def _input(self, name, dims, dtype):
        tensor = self._builder.input(name, dims, dtype)
        shape = [self._extents.get(dim, dim) for dim in dims]
        self._values[tensor] = Value(TensorType(dtype, shape), runtime=True)
        return tensor

    def _node(self, op, *operands):
        op = op if hasattr(op, "expand") else Traced(op)
        tensor = self._builder.apply(op, *operands)
        values = [constant(x) if isinstance(x, np.ndarray) else self._values[x] for x in operands]
        self._values[tensor] = op(*values)
        for operand in operands:
            if not isinstance(operand, np.ndarray):
                self._unused.pop(operand, None)
        self._unused[tensor] = None
        return tensor

    def _with_fixed(self, x, axis):
        """x, reduced along the axis if that varies, and the axis's extent."""
        if isinstance(self._values[x].shape[axis], Sym):
            x = self._node(ops.Reduce("mean", (axis,), keepdims=True), x)
        return x, self._values[x].shape[axis]

    def _other(self):
        return self._pick(*self._tensors)

    def unary(self, x):
        return self._node(ops.Elementwise(self._pick("relu", "tanh", "neg", "sigmoid", "abs")), x)

    def binary(self, x):
        function = self._pick("add", "sub", "max", "mul")

        def combined(a, b):
            a, b = _cut_alike(a, b, keep=[n for n in range(4) if 1 in (a.shape[n], b.shape[n])])
            return apply(function, a, apply("tanh", b) if function == "mul" else b)

        other = self._other()
        sizes = map(max, self._values[x].shape, self._values[other].shape, strict=False)
        return self._node(combined, x, other if product(sizes) < _LARGEST else x)

    def scale(self, x):
        x, channels = self._with_fixed(x, 1)
        factors = normal(self._rng, *self._pick((), (channels, 1, 1)))
        return self._node(ops.Elementwise(self._pick("add", "mul")), x, np.asarray(factors))

    def conv(self, x, strides=None):
        x, channels = self._with_fixed(x, 1)
        groups = self._pick(1, 1, channels)
        outputs = groups * self._pick(1, 2) if groups > 1 else self._pick(2, 3, 8, 16)
        taps, strides = self._pick(1, 3), strides or self._pick(1, 1, 2)
        op = ops.Conv(strides, pads="SAME", groups=groups, activation=self._pick(None, "relu"))
        bias = self._pick([], [self._weights(outputs)])
        y = self._node(op, x, self._weights(outputs, channels // groups, taps, taps), *bias)
        if self._pick(False, True):
            return y
        statistics = [self._weights(outputs) for _ in range(3)]
        return self._node(ops.BatchNorm(), y, *statistics, 1 + abs(self._weights(outputs)))

    def residual(self, x):
        x, channels = self._with_fixed(x, 1)
        y = self._node(ops.Conv(), x, self._weights(channels, channels, 1, 1))
        return self.unary(self._node(ops.Elementwise("add"), y, x))

    def conv_transpose(self, x):
        x, channels = self._with_fixed(x, 1)
        op, taps = ops.ConvTranspose(strides=(self._pick(1, 2), 2)), self._pick(1, 2, 3)
        return self._node(op, x, self._weights(2, channels, taps, 2).transpose(1, 0, 2, 3))

    def computed_weights(self, x):
        x, channels = self._with_fixed(x, 1)

        def convolved(x, other, weights):
            level = apply("tanh", ops.Reduce("mean", range(4))(other))
            return ops.Conv()(x, apply("add", weights, apply("mul", level, 0.1)))

        return self._node(convolved, x, self._other(), self._weights(4, channels, 1, 1))

    def packed(self, x):
        for axis in range(4):
            x, _ = self._with_fixed(x, axis)
        pack = ops.ConvertConvWeights(ops.WeightLayout.i4o4(self._pick(1, 2)))
        return self._node(lambda x: ops.Reshape((1, -1, 4, 4))(pack(x)), x)

    def pool(self, x, strides=None):
        mode, strides = self._pick("max", "average"), strides or self._pick(1, 2)
        return self._node(ops.Pool(mode, self._pick(2, 3), strides, pads="SAME"), x)

    def reduce(self, x):
        axes = self._rng.choice(4, self._pick(1, 2), replace=False).tolist()
        return self._node(ops.Reduce(self._pick("mean", "max"), axes, keepdims=True), x)

    def softmax(self, x):
        return self._node(Softmax(self._pick(0, 1, 2, 3)), x)

    def linear(self, x):
        x, length = self._with_fixed(x, 3)
        return self._node(ops.MatMul(), x, self._weights(self._pick(1, 3, 8), length).T)

    def gram(self, x):
        if max(self._values[x].shape[2:]) > 16:
            return self.reduce(x)
        turned = ops.Transpose((0, 1, 3, 2))
        return self._node(lambda x: apply("mul", ops.MatMul()(x, turned(x)), 0.1), self.bounded(x))

    def bounded(self, x):
        return self._node(ops.Elementwise("tanh"), x)

    def transpose(self, x):
        return self._node(ops.Transpose(self._rng.permutation(4).tolist()), x)

    def slice(self, x):
        start, end, step = self._pick((0, 2**62, 2), (-1, -(2**62), -1), (-2, 2**62, 1), (0, 2, 1))
        return self._node(ops.Slice((start,), (end,), (self._pick(0, 1, 2, 3),), (step,)), x)

    def reshape(self, x):
        change = self._pick(
            lambda n, c, h, w: (n, c * h, 1, w),
            lambda n, c, h, w: (n, c, w, h),
            lambda n, c, h, w: (n * c, 1, h, w),
            lambda n, c, h, w: (n, c, h * w, 1),
            lambda n, c, h, w: (n, 1, 1, c * h * w),
        )
        return self._node(lambda x: ops.Reshape(change(*x.shape))(x), x)

    def expand(self, x):
        first = Take(2, 0, 1)
        return self._node(lambda x: ops.Expand((3, 1))(first(x)), x)

    def crop(self, x):
        return self._node(lambda x, y: ops.Crop()(x, _cut_alike(x, y)[0]), x, self._other())

    def join(self, x):
        """A Concat of tensors that exist, and may have other users or be joined twice."""
        axis = self._pick(0, 1, 2, 3)
        joined = ops.Concat(axis)
        return self._node(lambda *x: joined(*_cut_alike(*x, keep=[axis])), x, self._other())

    def branches(self, x, depth=0):
        """A Concat of fresh branches, which can be written in place."""
        x, _ = self._with_fixed(x, 1)
        on_channels = [
            lambda x: self.conv(x, strides=1),
            lambda x: self.branches(x, depth + 1) if depth < 1 else x,
        ]
        alike = [self.unary, self.softmax, self.host, self.residual, lambda x: self.pool(x, 1)]
        axis = 1 if depth else self._pick(0, 1, 1, 2, 3)
        moves = alike + on_channels * 3 if axis == 1 else alike
        parts = [self._pick(*moves)(x) for _ in range(self._pick(2, 3))]
        self._tensors.append(self._pick(*parts))
        return self._node(ops.Concat(axis), *parts)

    def gather(self, x):
        axis = self._pick(1, 2, 3)
        indices = self._pick(
            self._indices,
            np.array([4, -1, 0]),
            lambda: self._node(lambda i: apply("max", i, -2), self._indices),
        )
        indices = indices() if callable(indices) else indices

        def gathered(x, indices):
            first = Take(axis, 0, 1)(x)
            rows = [apply("add", first, row / 4) for row in range(2)] * (_TABLE_ROWS // 2)
            return Gather(axis)(ops.Concat(axis)(*rows, x), indices)

        return self._node(gathered, x, indices)

    def lookup(self, x):
        table = self._weights(_TABLE_ROWS, 1, 2, 4)
        return self._node(Gather(0), table, self._indices)

    def scatter(self, x):
        def scattered(x, indices):
            loop = LoopGather(
                3,
                (1, 1, x.size),
                Addressing(stride=(0, 0, 1)),
                Addressing(step=x.size, stride=(0, 0, 1), indexed=True),
                (_TABLE_ROWS * x.shape[0], *x.shape[1:]),
            )
            return loop(x, indices)

        return self._node(scattered, self.reduce(x), self._indices)

    def host(self, x):
        return self._node(HostStep(np.sin), x)

    def kernel(self, x):
        return self._node(Halve(), x)

    _MOVES = (
        *(unary, binary, conv, branches, transpose, slice, reshape, join) * 2,
        *(scale, residual, conv_transpose, computed_weights, packed, pool, reduce, softmax),
        *(linear, gram, expand, crop, gather, lookup, scatter, host, kernel),
    )


def _cut_alike(a, b, keep=()):
    """Both tensors, cut to the same extents except along the axes `keep`."""
    for axis in set(range(4)) - set(keep):
        count = min(a.shape[axis], b.shape[axis])
        a, b = Take(axis, 0, count)(a), Take(axis, b.shape[axis] - count, count)(b)
    return a, b
