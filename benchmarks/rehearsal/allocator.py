"""A model of torch's caching allocator, on one stream and with its default settings.

Torch takes memory from the driver in segments, and cuts tensors out of them. It can return only a segment
that is wholly free, so one small tensor can keep a large segment from vLLM.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass

MIB = 2**20


@dataclass(eq=False)
class Block:
    address: int
    size: int
    pool: list[tuple[int, int]]  # the sizes and addresses of the free blocks of its kind, in order
    before: "Block | None" = None  # its neighbours within the segment
    after: "Block | None" = None


class Allocator:
    def __init__(self, capacity: int) -> None:
        self.capacity, self.reserved, self.allocated = capacity, 0, 0
        self._small: list[tuple[int, int]] = []
        self._large: list[tuple[int, int]] = []
        self._free: dict[int, Block] = {}  # by address
        self._next_address = 0

    def allocate(self, size: int) -> Block:
        """The start of the smallest free block that is large enough, or else of a new segment."""
        size = _rounded(size, 512)
        pool = self._small if size <= MIB else self._large
        place = bisect_left(pool, (size, 0))
        block = self._take(self._free[pool[place][1]]) if place < len(pool) else self._segment(size, pool)
        if block.size - size > (0 if pool is self._small else MIB):
            rest = Block(block.address + size, block.size - size, pool, block, block.after)
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            self._put(rest)
        self.allocated += block.size
        return block

    def free(self, block: Block) -> None:
        self.allocated -= block.size
        if block.after and block.after.address in self._free:
            _join(block, self._take(block.after))
        if block.before and block.before.address in self._free:
            block = _join(self._take(block.before), block)
        self._put(block)

    def empty_cache(self) -> None:
        for block in [each for each in self._free.values() if not (each.before or each.after)]:
            self.reserved -= self._take(block).size

    def _segment(self, size: int, pool: list[tuple[int, int]]) -> Block:
        """Where the device is full, torch empties its cache and tries again. This goes on regardless."""
        size = 20 * MIB if MIB < size < 10 * MIB else _rounded(size, 2 * MIB)
        if self.reserved + size > self.capacity:
            self.empty_cache()
        self.reserved += size
        self._next_address += size
        return Block(self._next_address - size, size, pool)

    def _put(self, block: Block) -> None:
        self._free[block.address] = block
        insort(block.pool, (block.size, block.address))

    def _take(self, block: Block) -> Block:
        del block.pool[bisect_left(block.pool, (block.size, block.address))]
        return self._free.pop(block.address)


def _join(first: Block, second: Block) -> Block:
    first.size, first.after = first.size + second.size, second.after
    if second.after:
        second.after.before = first
    return first


def _rounded(size: int, unit: int) -> int:
    return size + -size % unit
