"""Estimate the time of the work in a LaneWork. `timing.json` gives each rate's source."""

import math
from typing import NamedTuple

from vllm_qaic.cost.lane_work import Bank, LaneWork

# The bytes of an activation.
_FP16 = 2
_MIB = 2**20
# A core takes so many rows at its full rate. No longer bank has been seen to be cut by columns.
_SHORT_ROWS = 128
# Routing is uneven. These give the lab's counts for Qwen3-30B-A3B: 23 of the busiest chip's 32
# experts have any of 128 tokens, and the busiest of 32 has 5.7 times its even share.
_GAMMA_SHAPE = 0.42
_BUSIEST_PER_LOG = 1.64


class LaneRates(NamedTuple):
    """The rates of one chip, or of one core."""

    bank_bytes_per_s: float
    core_bytes_per_s: float
    short_multiply_adds_per_s: float
    long_multiply_adds_per_s: float
    scan_s: float
    chip_sum_s: float
    zero_s: float
    lane_sum_s: float
    spilled_sum_s: float
    crossing_s_per_mib: float
    sliced_s_per_mib: float
    sent_s_per_mib: float


class Cut(NamedTuple):
    """How the compiler cuts one layer's work."""

    chips: int
    cores: float
    weight_bytes: float
    # With -mdts-mos=1, every lane stays whole on one chip.
    keeps_lanes: bool
    # The bytes of a tile of rows: -size-split-granularity.
    tile_bytes: int


class LaneTime(NamedTuple):
    """Seconds, by the parts of a RunTime that they add to."""

    weights: float
    arithmetic: float
    links: float


def lane_time(work: LaneWork, cut: Cut, rates: LaneRates) -> LaneTime:
    """The rounds run in turn. Within one, reading the weights overlaps the arithmetic."""
    weights = 0.0
    arithmetic = work.scanned * rates.scan_s + work.summed_across * rates.chip_sum_s
    on_each_chip = work.zeroed * rates.zero_s + work.summed * rates.lane_sum_s
    arithmetic += (on_each_chip + work.spilled * rates.spilled_sum_s) / cut.chips
    sent = work.sent * (cut.chips - 1) / cut.chips
    for bank, count in work.banks:
        reading, computing = _bank_seconds(bank, cut, rates)
        weights += count * reading
        arithmetic += count * max(0, computing - reading)
        sent += count * _sent_for_columns(bank, cut)
    crossing = work.crossing * rates.crossing_s_per_mib + work.sliced * rates.sliced_s_per_mib
    links = (sent * rates.sent_s_per_mib + crossing * (cut.chips > 1)) * _FP16 / _MIB
    return LaneTime(weights, arithmetic, links)


def _bank_seconds(bank: Bank, cut: Cut, rates: LaneRates) -> tuple[float, float]:
    """The time for reading and for computing, on the busiest chip."""
    lanes = math.ceil(bank.lanes / cut.chips)
    cores_a_lane = _busy_cores(lanes, bank.rows, cut.cores) / lanes
    tile = min(bank.rows, max(1, cut.tile_bytes // (_FP16 * max(bank.depth, bank.width))))
    rows = bank.rows
    read_lanes: float = lanes
    if bank.load is not None:
        mean = bank.load * bank.rows
        busiest = mean * max(1, _BUSIEST_PER_LOG * math.log(bank.lanes))
        rows = min(rows, tile * math.ceil(busiest / tile))
        if tile == bank.rows:
            # An empty lane then skips its weights.
            read_lanes = max(1, lanes * (1 - (1 + mean / _GAMMA_SHAPE) ** -_GAMMA_SHAPE))
    each = bank.depth * bank.width
    by_chip = read_lanes / rates.bank_bytes_per_s
    by_core = 1 / (rates.core_bytes_per_s * cores_a_lane)
    is_short = tile <= _SHORT_ROWS
    rate = rates.short_multiply_adds_per_s if is_short else rates.long_multiply_adds_per_s
    return each * cut.weight_bytes * max(by_chip, by_core), rows * each / (rate * cores_a_lane)


def _busy_cores(lanes: int, rows: int, cores: float) -> float:
    """How many cores a chip's lanes keep busy."""
    if lanes <= 2 or (lanes <= 4 and rows <= _SHORT_ROWS):
        return cores
    if lanes <= cores:
        return lanes
    # 19 lanes on 16 cores were 1.4 times slower than 16, and 20 or more fell back on 4 cores.
    return lanes / 1.4 if lanes < 1.25 * cores else min(4, cores)


def _sent_for_columns(bank: Bank, cut: Cut) -> float:
    """With no flag, a bank that widens short rows is cut by columns, so its rows cross twice."""
    if cut.keeps_lanes or bank.depth >= bank.width or bank.rows > _SHORT_ROWS:
        return 0
    return bank.lanes * bank.rows * (cut.chips - 1) * (bank.depth + bank.width / cut.chips)
