"""Dependencies in a memory where many different views overlap, at a bounded cost for each access.

Accesses are logged in order of time, in nested blocks. An access that meets all of a block waits
for one node that stands for the block. Views count as the rectangles around them.
"""

from __future__ import annotations

from workbench.analysis.timing.schedule.graph import JOIN, ORDER, Graph
from workbench.analysis.timing.schedule.overlaps import Box

_FAN_OUT = 4
# After opening this many blocks, a search waits for the whole of each other block that it meets.
_MOST_OPENED = 48


class _Block:
    __slots__ = ("around", "newest", "node", "parts", "shared")

    def __init__(self, around: Box, shared: Box, node: int, parts: list[_Block]) -> None:
        self.around = around  # the smallest box that holds all its parts
        # The parts' innermost edges, which cross where the parts have no common byte. Either way,
        # a box that passes `meets` against these edges meets every part.
        self.shared = shared
        self.node = node  # -1 until a block of several is waited for
        self.newest: int = parts[-1].newest if parts else node
        self.parts = parts


def _joined(parts: list[_Block]) -> _Block:
    tops, bottoms, lefts, rights, _ = zip(*[part.around for part in parts], strict=True)
    around = Box(min(tops), max(bottoms), min(lefts), max(rights), False)
    tops, bottoms, lefts, rights, _ = zip(*[part.shared for part in parts], strict=True)
    return _Block(around, Box(max(tops), min(bottoms), max(lefts), min(rights), False), -1, parts)


class _Log:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._blocks: list[_Block] = []  # the oldest first
        self._count = 0

    def append(self, box: Box, node: int) -> None:
        self._blocks.append(_Block(box, box, node, []))
        count = self._count = self._count + 1
        while count % _FAN_OUT == 0:
            count //= _FAN_OUT
            self._blocks[-_FAN_OUT:] = [_joined(self._blocks[-_FAN_OUT:])]

    def meeting(self, box: Box, since: int, position: int, hides: bool) -> tuple[list[int], int]:
        """The nodes after `since` that meet `box`, and the last that covers it if one `hides`."""
        found, opened, pending = [], 0, self._blocks.copy()
        while pending and (block := pending.pop()).newest > since:
            if not box.meets(block.around):
                continue
            if not block.parts or box.meets(block.shared) or opened == _MOST_OPENED:
                found.append(self._node(block, position))
                if hides and block.around.covers(box):
                    return found, block.node
            else:
                opened += 1
                pending += block.parts
        return found, since

    def _node(self, block: _Block, position: int) -> int:
        if block.node < 0:
            waits = [(self._node(part, position), ORDER) for part in block.parts]
            block.node = self._graph.add(JOIN, position, waits)
        return block.node


class AccessLogs:
    """The reads and the writes of one such memory."""

    def __init__(self, graph: Graph) -> None:
        self.reads, self.writes = _Log(graph), _Log(graph)

    def writers(self, box: Box, own_writer: int, position: int) -> list[int]:
        found, _ = self.writes.meeting(box, own_writer - 1, position, hides=True)
        return found

    def users(self, box: Box, own_writer: int, position: int) -> list[int]:
        found, since = self.writes.meeting(box, own_writer - 1, position, hides=True)
        return found + self.reads.meeting(box, since, position, hides=False)[0]
