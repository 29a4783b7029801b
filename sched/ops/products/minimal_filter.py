"""The matrices of Winograd's minimal filtering along one axis, by Toom-Cook interpolation."""

import functools
from collections.abc import Sequence

import numpy as np
from attrs import frozen
from numpy.polynomial import polynomial

from clsched.ctype import literal
from clsched.tensor import FLOAT32, Array

_MAGNITUDES = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0), 10: (0.4375, 0.875, 1.25, 2.5)}
"""The points are 0, these with both signs, and infinity. They keep the rounding error small."""

type Transform = tuple[Array, ...]
"""Sparse matrices that are applied in turn."""


@frozen(eq=False)
class MinimalFilter:
    """outputs = results((weights(taps)) * (cells(inputs))), with `points` multiplications."""

    points: int
    cells: Transform
    weights: Transform
    results: Transform


@functools.cache
def minimal_filter(outputs: int, taps: int) -> MinimalFilter:
    """For one tap, or else for 4, 6, 8 or 10 points: outputs + taps - 1."""
    count = outputs + taps - 1
    if taps == 1:
        return MinimalFilter(count, (), (np.ones((count, 1)),), ())
    roots = np.array([0.0, *(sign * a for a in _MAGNITUDES[count] for sign in (1, -1))])

    def vanishing(*skipped: int) -> Array:
        coefficients = polynomial.polyfromroots(np.delete(roots, list(skipped)))
        return np.pad(coefficients, (0, count - len(coefficients)))

    # A pair of opposite points shares the even and the odd half of its sums.
    halves = np.stack([vanishing(0), *np.zeros((count - 2, count)), vanishing()])
    crossing, butterfly = np.eye(count), np.eye(count)
    for n in range(1, count - 1, 2):
        halves[n + 1] = vanishing(n, n + 1)
        halves[n] = np.roll(halves[n + 1], 1)
        crossing[n : n + 2, n : n + 2] = [[1, roots[n]], [1, -roots[n]]]
        butterfly[n : n + 2, n : n + 2] = [[1, 1], [1, -1]]

    def powers(terms: int) -> Array:
        return np.vstack([np.vander(roots, terms, increasing=True), np.eye(terms)[-1]])

    scales = [1 / np.prod(root - np.delete(roots, n)) for n, root in enumerate(roots)]
    weights = powers(taps) * np.array([*scales, 1])[:, None]
    results = powers(outputs).T @ np.linalg.inv(butterfly)
    return MinimalFilter(count, (halves, crossing), (weights,), (butterfly, results))


def transformed(transform: Transform, inputs: Sequence[str], kind: str, name: str) -> str:
    """Statements that declare `name`0, `name`1... of the type `kind`."""
    lines = []
    for stage, matrix in enumerate(transform):
        sums = [_combination(row, inputs, kind) for row in matrix]
        inputs = [f"{name}_{stage}_{n}" for n in range(len(sums))]
        lines += [f"const {kind} {a} = {b};" for a, b in zip(inputs, sums, strict=True)]
    lines += [f"const {kind} {name}{n} = {value};" for n, value in enumerate(inputs)]
    return "\n".join(lines)


def _combination(row: Array, inputs: Sequence[str], kind: str) -> str:
    terms = [(factor, name) for factor, name in zip(row, inputs, strict=True) if abs(factor) > 1e-9]
    text = ""
    for factor, name in sorted(terms, key=lambda term: term[0] != 1):
        constant = f"({kind}){literal(np.array(factor, FLOAT32))}"
        if not text:
            text = name if factor == 1 else f"{constant} * {name}"
        elif abs(factor) == 1:
            text = f"{text} {'+' if factor > 0 else '-'} {name}"
        else:
            text = f"fma({constant}, {name}, {text})"
    return text
