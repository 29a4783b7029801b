"""What an engine has done, and is doing."""

from collections.abc import Mapping

from attrs import frozen

QUANTILES = (0.5, 0.9, 0.99)


@frozen
class Stats:
    completed: int
    failed: int
    cancelled: int
    refused: int
    """With `Overloaded`."""
    waiting: int
    running: int
    batches: Mapping[int, int]
    """How many batches carried each number of requests."""
    latency: Mapping[float, float]
    """Seconds at each quantile, over the latest requests that completed. Empty before the first."""
    plans: int
    """Held now."""
    compiled: int
    """Plans, so far."""
    tuned: int
    """Decisions that this engine timed."""
    programs_built: int
    """From source, by all engines on its devices."""
    memory: Mapping[str, int]
    """Bytes of "weights", "activations" and "outputs", held by all engines on its devices."""
