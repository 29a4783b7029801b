"""Elementwise arithmetic that rides along in another op's kernel."""

from collections.abc import Callable, Iterator

from attrs import evolve, frozen

from clsched.ctype import computed_dtype
from clsched.tensor import DType, View

OWN = "own"
"""The name of the value that the kernel itself computed."""


@frozen
class Term:
    """An expression. In `snippet`, {0}, {1}... are its arguments and {T} is its type.

    `vector` says that it is also right when all of those are vectors of the same width.
    """

    snippet: str
    dtype: DType
    vector: bool


@frozen
class Assignment:
    """Each argument is `OWN`, an operand's name or an earlier assignment's name."""

    name: str
    term: Term
    arguments: tuple[str, ...] = ()


@frozen
class Result:
    """Where a kernel's values go: through `assignments`, the last of which is stored in `view`.

    The operands have the shape of `view`. `dtype` is the type of the kernel's own value.
    """

    view: View
    dtype: DType
    operands: tuple[tuple[str, View], ...] = ()
    assignments: tuple[Assignment, ...] = ()

    def rearranged(self, change: Callable[[View], View]) -> Result:
        """The same result under other coordinates, or a part of it."""
        operands = tuple((name, change(view)) for name, view in self.operands)
        return evolve(self, view=change(self.view), operands=operands)

    def then(self, later: Result) -> Result:
        """`later`, with this one's values as its own instead of a kernel's."""
        last = f"first_{self.assignments[-1].name}"
        earlier = (
            Assignment(f"first_{step.name}", step.term, tuple(f"first_{a}" for a in step.arguments))
            for step in self.assignments
        )
        return evolve(
            later,
            operands=(*((f"first_{name}", view) for name, view in self.operands), *later.operands),
            assignments=(*earlier, *later._reading(last)),
        )

    def biased(self, bias: View) -> Result:
        """Add `bias` to the kernel's value before all else."""
        addition = Term("{0} + {1}", computed_dtype(self.dtype), vector=True)
        return evolve(
            self,
            operands=(("bias", bias.broadcast(self.view.shape)), *self.operands),
            assignments=(Assignment("biased", addition, (OWN, "bias")), *self._reading("biased")),
        )

    def _reading(self, name: str) -> Iterator[Assignment]:
        """The assignments, with that name in place of `OWN`."""
        for step in self.assignments:
            yield evolve(step, arguments=tuple(name if a == OWN else a for a in step.arguments))
