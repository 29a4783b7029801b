"""Attention as its kernels see it."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Protocol

import numpy as np
from attrs import frozen

from clsched import ctype
from clsched.codegen import Code, Coordinate
from clsched.extent import Extent, product, same
from clsched.formula import Result
from clsched.site import Site
from clsched.tensor import DType, View

SWALLOWS = -1e30
"""Adding this or less to a score gives that same number."""

type Zeroed = Literal["masked", "nan"] | None
"""The rows that give zeros: those whose weights sum to 0, or those and any that sum to NaN."""


@frozen
class Mask:
    """(*batches, queries, keys): added to the scores or, with a `fill`, nonzero where they stay."""

    view: View
    fill: float | None = None

    @property
    def is_of_keys(self) -> bool:
        """Whether it hides the same keys from every query."""
        shared = same(self.view.strides[-2], 0) or same(self.view.shape[-2], 1)
        return self.fill is not None and shared


@frozen
class Attending:
    """result[b, i] = the sum over j of softmax_j(scores[b, i, j]) * value[b, j]

    query is (*batches, queries, depth), key is (*batches, keys, depth), value is
    (*batches, keys, width) and result is (*batches, queries, width). Heads are batch axes, along
    which shared keys and values have a stride of 0. None of these extents is 0.
    """

    query: View
    key: View
    value: View
    masks: tuple[Mask, ...]
    result: Result
    scale: float
    causal: Extent | None = None
    """If set, query i sees no key past i + causal."""
    zeroed: Zeroed = None
    half: bool = False
    """Whether operands and weights may be rounded to halves. Scores may not."""
    future: float = -math.inf
    """The score of the keys that causality hides. If finite, a fully masked row averages them."""
    cap: float | None = None

    @property
    def batches(self) -> Extent:
        return product(self.query.shape[:-2])

    @property
    def queries(self) -> Extent:
        return self.query.shape[-2]

    @property
    def keys(self) -> Extent:
        return self.key.shape[-2]

    @property
    def depth(self) -> int:
        return int(self.query.shape[-1])

    @property
    def width(self) -> int:
        return int(self.value.shape[-1])

    @property
    def dtype(self) -> DType:
        """Of the arithmetic."""
        return ctype.computed_dtype(self.query.dtype)

    @property
    def flops(self) -> Extent:
        return 2 * self.batches * self.queries * self.keys * (self.depth + self.width)

    def describe(self) -> tuple[object, ...]:
        """What a tuning choice holds for."""
        sizes = (self.batches, self.queries, self.keys, self.depth, self.width)
        kind = (self.query.dtype, len(self.masks), self.causal is not None, self.half)
        return ("attention", *sizes, *kind)

    def context(self, code: Code) -> dict[str, Any]:
        """For a template: `problem`, `score`, `keys_end` and the accesses `q`, `k`, `v` and `out`.

        Their coordinates are batch, position and depth.
        """
        last = self.query.rank - 1
        groups = (range(last - 1), (last - 1,), (last,))
        masks = [(code.read(mask.view, *groups), mask) for mask in self.masks]

        def literal(number: float) -> str:
            return ctype.literal(np.asarray(number, self.dtype))

        def score(dot: str, batch: Coordinate, query: str | Sequence[str], key: Coordinate) -> str:
            """The scaled and masked score, at positions that are in range.

            `dot` is a vector if there are several queries. A score can be near -FLT_MAX, so take
            the row's maximum off it before multiplying it by anything.
            """
            queries = [query] if isinstance(query, str) else query
            lanes = str(len(queries)) if len(queries) > 1 else ""
            kind = ctype.value_type(self.dtype, len(queries))
            text = f"({dot}) * {literal(self.scale)}"
            if self.cap:
                text = f"tanh_{kind}({text} * {literal(1 / self.cap)}) * {literal(self.cap)}"
            for access, mask in masks:
                shared = same(mask.view.strides[-2], 0)
                cells = [access.load(batch, i, key) for i in (queries[:1] if shared else queries)]
                if mask.fill is None:
                    text = f"({text}) + ({kind})({', '.join(cells)})"
                else:
                    kept = ", ".join(f"(int)({cell} != 0)" for cell in cells)
                    text = f"(int{lanes})({kept}) != 0 ? ({text}) : ({kind}){literal(mask.fill)}"
            if self.causal is not None:
                seen = f"(int{lanes})({', '.join(queries)}) + {code.number(self.causal)}"
                text = f"({key}) <= {seen} ? ({text}) : ({kind}){literal(self.future)}"
            return f"({text})"

        def keys_end(batch: str, first: str, last: str) -> str:
            """The end of the keys that carry weight for the queries from `first` to `last`."""
            keys = code.number(self.keys)
            if self.causal is None:
                return keys
            causal = code.number(self.causal)
            seen = f"min({keys}, {last} + 1 + {causal})"
            if self.future == -math.inf:
                return seen
            if self.future > SWALLOWS or not all(mask.is_of_keys for mask in self.masks):
                return keys
            # Hidden keys weigh nothing if every query keeps one. Padding lies at either end.
            kept = (
                " && ".join([f"{access.load(batch, 0, key)} != 0" for access, _ in masks] or "1")
                for key in (0, f"clamp({first} + {causal}, 0, {keys} - 1)")
            )
            return f"({first} + {causal} >= 0 && (({') || ('.join(kept)})) ? {seen} : {keys})"

        return {
            "keys_end": keys_end,
            "problem": self,
            "flops": self.flops,
            "score": score,
            "q": code.read(self.query, *groups),
            "k": code.read(self.key, *groups),
            "v": code.read(self.value, *groups),
            "out": code.result(self.result, *groups),
        }


class Variant(Protocol):
    """One way to compute attention: a frozen attrs class, whose repr names it in tuning."""

    def lower(self, problem: Attending, site: Site) -> None: ...
