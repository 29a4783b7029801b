"""Replays plans on a device's command queues, within its memory budget."""

from clsched.queues.lanes import Lanes
from clsched.queues.memory import Memory
from clsched.queues.replay import Chore, Replay
from clsched.queues.script import LARGE_BYTES, Binding, Script

__all__ = ["LARGE_BYTES", "Binding", "Chore", "Lanes", "Memory", "Replay", "Script"]
