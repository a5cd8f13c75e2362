"""The cards' published figures, for planning where there is no chip to ask."""

from typing import NamedTuple

from vllm_qaic.backends.memory import DeviceMemory
from vllm_qaic.backends.protocol import Footprint
from vllm_qaic.errors import ConfigError
from vllm_qaic.graph.microscaling import MXFP6_BYTES, MXINT8_BYTES


class Product(NamedTuple):
    """A model of card. Cores, memory, bandwidth and arithmetic are one chip's."""

    title: str
    chips: int
    cores: int
    # In bytes, bytes a second, and fp16 operations a second.
    memory: int
    bandwidth: float
    flops: float

    def free_memory(self, chips: int) -> DeviceMemory:
        """The memory of so many idle chips."""
        return DeviceMemory(self.memory * chips, self.memory * chips)


PRODUCTS = {
    "standard": Product("AI 100 Standard", 1, 14, 16_000 * 2**20, 137e9, 110e12),
    "pro": Product("AI 100 Pro", 1, 16, 32_000 * 2**20, 137e9, 125e12),
    "ultra": Product("AI 100 Ultra", 4, 16, 32_000 * 2**20, 137e9, 290e12 / 4),
    # Its arithmetic is not published. This is the Ultra's, for half of the cores.
    "080-ultra": Product("AI 080 Ultra", 4, 8, 32_000 * 2**20, 137e9, 290e12 / 8),
}


def cards_with(cores: int, chips: int) -> dict[str, Product]:
    """The cards that such chips may be. A container may see only some of a card's chips."""
    return {name: c for name, c in PRODUCTS.items() if c.cores == cores and c.chips >= chips}


def card_footprint(mxfp6: bool, mxint8_kv: bool) -> Footprint:
    """The bytes that a weight and an element of KV cache take on a card."""
    return Footprint(MXFP6_BYTES if mxfp6 else 2, 2, MXINT8_BYTES if mxint8_kv else 2)


def divide_cores(total: int, first: int | None, second: int | None, parts: int) -> tuple[int, int]:
    """Two programs' cores on one chip, given any that the user has set.

    By default the second gets one in `parts` of them.
    """
    first = first or total - (second or max(1, total // parts))
    second = second or total - first
    if min(first, second) < 1 or first + second > total:
        raise ConfigError(
            f"Two programs share {total} cores of a chip, and num_cores leaves too few. Give "
            "each its part in num_cores, or the second a device_group of its own."
        )
    return first, second
