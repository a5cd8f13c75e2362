"""The work that depends on where tensors lie: on which chips, and on how many of their cores."""

from typing import NamedTuple


class Bank(NamedTuple):
    """A MatMul of [lanes, rows, depth] by a constant [lanes, depth, width]."""

    lanes: int
    rows: int
    depth: int
    width: int
    # If the card can skip empty rows: the share of the tokens that a lane gets, on average.
    load: float | None = None

    @property
    def weights(self) -> int:
        """The elements of the constant."""
        return self.lanes * self.depth * self.width


class LaneWork(NamedTuple):
    """Of one run, and in elements over all chips."""

    # Each with its count. GraphWork has their weights and multiply-adds too.
    banks: tuple[tuple[Bank, int], ...] = ()
    # One core of one chip does these: a CumSum, and a sum over the chips.
    scanned: int = 0
    summed_across: int = 0
    # One core of each chip does these: filling with zeros, and a sum over its lanes. That is slower
    # if it spills out of the core's scratch memory.
    zeroed: int = 0
    summed: int = 0
    spilled: int = 0
    # The whole sources of the gathers that reach across chips. The second are slices of that axis.
    crossing: int = 0
    sliced: int = 0
    # Slices of single chips' results, which Adds bring together.
    sent: int = 0
