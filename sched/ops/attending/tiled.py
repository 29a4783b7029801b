"""Attention on any GPU: a work-group's queries meet the keys a tile at a time, in local memory."""

from attrs import frozen

from clsched.extent import ceil_div, size_class, typical
from clsched.kernel import DeviceInfo
from clsched.ops.attending.problem import Attending
from clsched.site import Site


@frozen
class Tiled:
    """`down` by `across` work-items, each with the scores of `rows` queries and `columns` keys."""

    down: int
    across: int
    rows: int
    columns: int

    @property
    def queries(self) -> int:
        return self.down * self.rows

    @property
    def keys(self) -> int:
        return self.across * self.columns

    def pitches(self, problem: Attending) -> tuple[int, int, int]:
        """The float4s to a row of queries or keys, of values and of weights.

        They are odd, so that neighbouring rows start in different banks.
        """
        return -(-problem.depth // 4) | 1, -(-problem.width // 4) | 1, self.keys // 4 | 1

    def local_bytes(self, problem: Attending) -> int:
        depth, width, weights = self.pitches(problem)
        return 16 * (
            self.queries * (depth + weights + self.across // 4) + self.keys * max(depth, width)
        )

    def lower(self, problem: Attending, site: Site) -> None:
        code, blocks = site.code(), ceil_div(problem.queries, self.queries)
        launch = code.launch(
            "attention/tiled",
            tiles=problem.batches * blocks,
            threads=self.down * self.across,
            local_bytes=self.local_bytes(problem),
            variant=self,
            grid=code.unravel("tile", (problem.batches, blocks)),
            **problem.context(code),
        )
        site.emit(launch)


def variants(problem: Attending, device: DeviceInfo) -> list[Tiled]:
    if device.is_cpu:
        return []
    across = 8 if problem.width <= 32 else 16
    queries, keys = size_class(typical(problem.queries)), size_class(typical(problem.keys))
    chunks = -(-problem.width // (4 * across))
    fitting = [
        variant
        for threads in (256, 128, 64)
        for rows in (4, 2, 1)
        for columns in (8, 4, 2, 1)
        if threads <= device.max_threads
        and rows * max(columns, 4 * chunks) <= 32
        and (variant := Tiled(threads // across, across, rows, columns)).keys <= max(keys, across)
        and (rows == 1 or variant.queries <= queries)
        and variant.local_bytes(problem) <= min(device.local_bytes, 49152)
    ]

    def cost(variant: Tiled) -> float:
        """In loads from local memory by one work-item. A round of keys also waits for memory."""
        tiles = typical(problem.batches) * -(-typical(problem.queries) // variant.queries)
        rounds = -(-typical(problem.keys) // variant.keys)
        dots = problem.depth / 4 * (variant.rows + variant.columns)
        sums = variant.keys * (variant.rows / 4 + chunks)
        staging = variant.keys * (problem.depth + problem.width) / variant.down / across
        crowd = max(1.0, tiles * variant.down * across / device.compute_units / 128)
        return rounds * ((dots + sums + staging + 8 * variant.rows) * crowd + 150)

    return sorted(fitting, key=cost)[:3]
