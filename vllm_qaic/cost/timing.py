"""Estimate how long a card takes over one run. No estimate has been checked on a card here."""

import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from vllm_qaic.config import QaicConfig
from vllm_qaic.cost.graph_work import GraphWork
from vllm_qaic.cost.lane_timing import Cut, LaneRates, lane_time
from vllm_qaic.cost.products import Product, card_footprint

CONSTANTS_FILE = Path(__file__).with_name("timing.json")
# Activations are fp16.
_ACTIVATION_BYTES = 2
GRANULARITY = "size-split-granularity"
# In KiB. Lanes have run with this on a card.
SHOWN_GRANULARITY = 512
# The compiler's default has held 512 rows of 2,048 elements.
_DEFAULT_GRANULARITY = 2048


class Constants(NamedTuple):
    """The rates and delays of one chip. `timing.json` gives each one's meaning and source."""

    dram_share: float
    mxfp6_weights_per_s: float
    matmul_share: float
    vector_elements_per_s: float
    matmul_start_s: float
    link_bytes_per_s: float
    exchange_s: float
    host_bytes_per_s: float
    run_s: float


class Placement(NamedTuple):
    """The chips that one program runs on, and its number formats."""

    product: Product
    chips: int
    # The chips of one stage share each of its layers.
    stages: int = 1
    mxfp6: bool = False
    mxint8_kv: bool = False
    # Its share of each chip's cores. That slows its arithmetic, and is taken not to slow its reads.
    core_share: float = 1
    # Whether it has -mdts-mos=1, and its -size-split-granularity in KiB.
    keeps_lanes: bool = False
    granularity: int = _DEFAULT_GRANULARITY

    @classmethod
    def of(cls, product: Product, config: QaicConfig, cores: int = 0) -> "Placement":
        """For a program with these settings. `cores` is its part of chips that it shares."""
        formats = config.formats
        sizes = (config.chips.count, config.compiler.stages)
        share = min(1, (cores or config.chips.max_cores or product.cores) / product.cores)
        given = dict(config.compiler.extra_args).get(GRANULARITY) or ""
        flags = (
            config.compiler.mdts_mos == 1,
            int(given) if given.isdecimal() else _DEFAULT_GRANULARITY,
        )
        return cls(product, *sizes, formats.mxfp6, formats.mxint8_kv, share, *flags)


class RunTime(NamedTuple):
    """Seconds, by what they are spent on. The parts add up to the whole."""

    weights: float = 0
    kv: float = 0
    arithmetic: float = 0
    links: float = 0
    host: float = 0

    @classmethod
    def total(cls, runs: Iterable["RunTime"]) -> "RunTime":
        """Each part's sum."""
        return cls(*map(sum, zip(*runs, strict=True)))

    def scaled(self, factor: float) -> "RunTime":
        """So many times each part."""
        return RunTime(*(part * factor for part in self))

    @property
    def bound(self) -> str:
        """The name of the largest part."""
        return self._fields[self.index(max(self))]


class Pipeline:
    """The clock of a card's queue. A run enters once the one before has left the first stage."""

    def __init__(self, stages: int) -> None:
        self._stages = stages
        self._free_at = 0.0
        # When all the queued work will be done.
        self.done_at = 0.0

    def enqueue(self, now: float, seconds: float) -> None:
        """Add work that takes `seconds` through all the stages."""
        start = max(now, self._free_at)
        self._free_at = start + seconds / self._stages
        self.done_at = max(start + seconds, self.done_at + seconds / self._stages)


def read_table(table: str, column: str) -> dict[str, float]:
    """One column of a table in `timing.json`, by each entry's name."""
    entries = json.loads(CONSTANTS_FILE.read_bytes())[table]
    return {name: entry[column] for name, entry in entries.items()}


@functools.cache
def fitted_constants() -> Constants:
    """The constants that were fitted to figures which owners of cards have published."""
    return Constants(**read_table("constants", "value"))


@functools.cache
def fitted_lane_rates() -> LaneRates:
    """The rates that were fitted to one lab's graphs for experts."""
    return LaneRates(**read_table("lane_rates", "value"))


def run_time(
    work: GraphWork,
    placement: Placement,
    constants: Constants,
    filled: float = 1,
    rates: LaneRates | None = None,
) -> RunTime:
    """From the start of one run to its results, through every stage.

    `filled` is the share of the shape's rows and context that holds tokens. A card skips the reads
    of the rest, and still computes with it.
    """
    product = placement.product
    width = placement.chips // placement.stages
    size = card_footprint(placement.mxfp6, placement.mxint8_kv)
    dram = product.bandwidth * constants.dram_share

    cores = product.cores * placement.core_share
    cut = Cut(width, cores, size.matmul_weight, placement.keeps_lanes, 1024 * placement.granularity)
    lanes = lane_time(work.lanes, cut, rates or fitted_lane_rates())
    banks = work.lanes.banks
    multiply_adds = work.multiply_adds - sum(bank.weights * bank.rows * n for bank, n in banks)
    matmul_weights = work.matmul_weights - sum(bank.weights * n for bank, n in banks)
    if placement.keeps_lanes:
        # A plain MatMul is then cut by tokens, so each chip reads all of its matrix.
        matmul_weights += (matmul_weights - work.gathered_weights) * (width - 1)

    weight_bytes = matmul_weights * size.matmul_weight + work.other_weights * size.other_weight
    weight_bytes += work.adapters * size.other_weight
    weight_bytes += work.packed_bytes
    # No speed is published for 4-bit weights, so they are taken to unpack as MXFP6 does.
    packed = work.packed_weights + (matmul_weights if placement.mxfp6 else 0)
    unpacking = packed / constants.mxfp6_weights_per_s / placement.core_share
    kv_bytes = (filled * work.kv + work.rings) * size.kv / min(width, work.kv_heads or width)
    state_bytes = work.other_state * size.other_weight / width
    matmuls = 2 * multiply_adds / (product.flops * constants.matmul_share)
    matmuls = max(matmuls, work.overlapped_elements / constants.vector_elements_per_s)
    vectors = work.vector_elements / constants.vector_elements_per_s
    # Each chip receives the parts that the others have.
    received = work.exchanged_elements * _ACTIVATION_BYTES * (width - 1) / width
    exchanges = work.exchanges if width > 1 else placement.stages - 1
    return RunTime(
        weights=(weight_bytes / dram + unpacking) / width + lanes.weights,
        kv=(kv_bytes + state_bytes) / dram,
        arithmetic=(matmuls + vectors) / (width * placement.core_share)
        + work.matmuls * constants.matmul_start_s
        + lanes.arithmetic,
        links=received / constants.link_bytes_per_s
        + exchanges * constants.exchange_s
        + lanes.links,
        host=constants.run_s + work.host_bytes / constants.host_bytes_per_s,
    )
