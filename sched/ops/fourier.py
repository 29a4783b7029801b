"""Discrete Fourier transforms, as matrix products.

A tensor's last axis holds a real part and, if its extent is 2, an imaginary part.
"""

import functools
from collections.abc import Callable

import numpy as np

from clsched.extent import size_class
from clsched.graph import Value, digest
from clsched.ops.elementwise import apply
from clsched.ops.matmul import MatMul
from clsched.ops.pad import resized_with_zeros
from clsched.ops.views import Reshape, Take, Transpose
from clsched.tensor import Array, DType, TensorType

_DIRECT = 512
"""Longer transforms are split, so that their cost grows like n log n."""
_RADIX = 64


def transform(x: Value, sign: int) -> Value:
    """For each k, the sum of x[j] * exp(sign * 2 pi i j k / n) along the last axis but one."""
    *lead, length, parts = x.shape
    n, parts = int(length), int(parts)
    if n <= _DIRECT:
        matrix = _table(_matrix, x.dtype, n, parts, sign)
        return Reshape((*lead, n, 2))(MatMul()(Reshape((*lead, n * parts))(x), matrix))
    radix = next(factor for factor in range(_RADIX, 0, -1) if n % factor == 0)
    if radix == 1:
        return _by_convolution(resized_with_zeros(x, x.rank - 1, 2), n, sign)
    last = len(lead) + 1
    swap = Transpose((*range(len(lead)), last, last - 1, last + 1))
    columns = transform(swap(Reshape((*lead, radix, n // radix, parts))(x)), sign)
    turned = _times(columns, _table(_twiddles, x.dtype, n, radix, sign))
    return Reshape((*lead, n, 2))(swap(transform(swap(turned), sign)))


def _by_convolution(x: Value, n: int, sign: int) -> Value:
    """Bluestein's method, for lengths with no small factor."""
    axis, chirp = x.rank - 2, _table(_chirp, x.dtype, n, sign)
    padded = resized_with_zeros(_times(x, chirp), axis, size_class(2 * n - 1))
    spectrum = _times(transform(padded, -1), _table(_chirp_spectrum, x.dtype, n, sign))
    return _times(Take(axis, 0, n)(transform(spectrum, 1)), chirp)


def _times(x: Value, factors: Value) -> Value:
    """A complex product. `factors` come from `_as_factors`."""
    straight, crossed = (Reshape(factors.shape[1:])(Take(0, n, 1)(factors)) for n in (0, 1))
    swapped = Take(x.rank - 1, 1, 2, -1)(x)
    return apply("add", apply("mul", x, straight), apply("mul", swapped, crossed))


@functools.lru_cache(maxsize=16)
def _table(make: Callable[..., Array], dtype: DType, *settings: int) -> Value:
    """A constant whose key is the same in every trace."""
    contents = np.ascontiguousarray(make(*settings), dtype)
    key = digest(make.__name__, dtype, settings)
    return Value(TensorType(dtype, contents.shape), key=key, data=contents)


def _roots(powers: Array, n: int) -> Array:
    """exp(2 pi i powers / n), exact at each quarter turn."""
    quarters, rest = np.divmod(4 * (powers % n), n)
    return np.asarray(np.array([1, 1j, -1, -1j])[quarters] * np.exp(0.5j * np.pi * rest / n))


def _as_factors(z: Array) -> Array:
    return np.array([np.stack([z.real, z.real], -1), np.stack([-z.imag, z.imag], -1)])


def _matrix(n: int, parts: int, sign: int) -> Array:
    z = _roots(sign * np.outer(np.arange(n), np.arange(n)), n)
    return np.stack([z, 1j * z][:parts], 1).view(np.float64).reshape(n * parts, 2 * n)


def _twiddles(n: int, radix: int, sign: int) -> Array:
    return _as_factors(_roots(sign * np.outer(np.arange(n // radix), np.arange(radix)), n))


def _chirp(n: int, sign: int) -> Array:
    return _as_factors(_roots(sign * np.arange(n) ** 2, 2 * n))


def _chirp_spectrum(n: int, sign: int) -> Array:
    size = size_class(2 * n - 1)
    distances = np.minimum(np.arange(size), size - np.arange(size))
    kernel = np.where(distances < n, _roots(-sign * distances**2, 2 * n), 0)
    return _as_factors(np.fft.fft(kernel) / size)
