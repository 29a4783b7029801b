"""Puts nodes in an order in which they can run."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from clsched.errors import ModelError
from clsched.graph import Node


def sorted_nodes(nodes: Sequence[Node], given: Collection[str]) -> list[Node]:
    """Each node after those that it reads, and otherwise as they come."""
    made: set[str] = set()
    for node in nodes:
        for name in filter(None, node.outputs):
            if name in made or name in given:
                raise ModelError(f"node {node.name!r} defines {name!r} a second time")
            made.add(name)
    readers = defaultdict(list)
    waiting = []
    for index, node in enumerate(nodes):
        sources = made.intersection(node.inputs)
        waiting.append(len(sources))
        for name in sources:
            readers[name].append(index)
    ready = [index for index, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        ordered.append(nodes[heapq.heappop(ready)])
        for name in ordered[-1].outputs:
            for reader in readers.get(name, ()):
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(ready, reader)
    if len(ordered) < len(nodes):
        stuck = [node for node, count in zip(nodes, waiting, strict=True) if count]
        raise ModelError(f"the graph has a cycle through node {_on_cycle(stuck).name!r}")
    return ordered


def _on_cycle(stuck: Iterable[Node]) -> Node:
    makers = {name: node for node in stuck for name in node.outputs if name}
    name, seen = next(iter(makers)), set()
    while name not in seen:
        seen.add(name)
        name = next(source for source in makers[name].inputs if source in makers)
    return makers[name]
