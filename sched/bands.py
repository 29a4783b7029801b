"""Says how a launch's tiles move down images, so that a CPU can run it just ahead of its reader."""

import math

from attrs import frozen

from clsched.extent import Extent, Sym, ceil_div, larger, same
from clsched.tensor import Storage, View


@frozen(eq=False)
class Lines:
    """A storage that is nothing but images of `height` lines, each `pitch` elements long."""

    storage: Storage
    height: Extent
    pitch: Extent

    @staticmethod
    def of(view: View, axis: int = 0) -> Lines | None:
        """For a view whose `axis` counts images, and whose next one counts their lines."""
        (images, height), (step, pitch) = view.shape[axis:][:2], view.strides[axis:][:2]
        whole = same(view.offset, 0) and same(images * height * pitch, view.storage.size)
        if whole and (same(images, 1) or same(step, height * pitch)):
            return Lines(view.storage, height, pitch)
        return None

    def matches(self, other: Lines) -> bool:
        alike = same(self.height, other.height) and same(self.pitch, other.pitch)
        return alike and self.storage is other.storage


@frozen(eq=False)
class Bands:
    """Each image of the result is `height` lines, and each line is `units` pieces of work.

    A tile takes the next `per_tile` pieces. Line j reads `reach` lines of its image in the source,
    from line j * step - before on.
    """

    source: Lines | None
    target: Lines | None
    height: Extent
    units: Extent
    per_tile: int = 1
    step: int = 1
    before: Extent = 0
    reach: Extent = 1

    @property
    def most_written(self) -> Extent:
        """The lines that one tile can span, from image to image too."""
        aligned = 1 if isinstance(self.units, Sym) else math.gcd(self.units, self.per_tile)
        return ceil_div(self.per_tile - aligned, self.units) + 1

    @property
    def most_read(self) -> Extent:
        assert self.source is not None
        advance = larger(self.step, self.source.height - (self.height - 1) * self.step)
        return (self.most_written - 1) * advance + larger(self.reach, self.before)
