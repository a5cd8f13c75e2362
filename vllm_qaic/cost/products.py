"""The cards' published figures, for planning where there is no chip to ask."""

from typing import NamedTuple

from vllm_qaic.config.tables import Scope
from vllm_qaic.cost.device import DeviceInfo, Footprint
from vllm_qaic.graph.microscaling import MXFP6_BYTES, MXINT8_BYTES

# The fp16 elements in 6 MiB, which is what the vendor fills of a core's 8 MB of scratch memory.
SCRATCH = 6 * 2**20 // 2


class Product(NamedTuple):
    """A model of card. Cores, memory, bandwidth and arithmetic are one chip's."""

    title: str
    chips: int
    cores: int
    # In bytes, bytes a second, and fp16 operations a second.
    memory: int
    bandwidth: float
    flops: float
    # One chip's part of the card's rated power.
    watts: float = 0
    scratch: int = SCRATCH

    @property
    def has_speed(self) -> bool:
        """Whether its bandwidth and arithmetic are published."""
        return bool(self.bandwidth)

    def device(self, host_memory: int) -> DeviceInfo:
        """Its chips, for the planner."""
        return DeviceInfo(
            "card",
            Scope.CARD,
            card_footprint(False, False),
            card_footprint(True, True),
            host_memory,
            self.cores,
            self.memory,
            scratch=self.scratch,
            # The compiler may pack the weights once for each form.
            shares_weights=False,
        )


PRODUCTS = {
    "standard": Product("AI 100 Standard", 1, 14, 16_000 * 2**20, 137e9, 110e12, 75),
    "pro": Product("AI 100 Pro", 1, 16, 32_000 * 2**20, 137e9, 125e12, 75),
    "ultra": Product("AI 100 Ultra", 4, 16, 32_000 * 2**20, 137e9, 290e12 / 4, 150 / 4),
    # Its power is taken to be the Ultra's.
    "080-ultra": Product("AI 080 Ultra", 4, 8, 32_000 * 2**20, 137e9, 222e12 / 4, 150 / 4),
    # The cores and 16 MB of scratch memory are the vendor's exporter's. Of the memory, only a
    # card's is announced, so the card counts as one chip. No speed is published.
    "ai200": Product("AI200", 1, 4, 768 * 10**9, 0, 0, scratch=2 * SCRATCH),
}


def cards_with(cores: int, chips: int) -> dict[str, Product]:
    """The cards of known speed that such chips may be.

    A container may see only some of a card's chips.
    """
    timed = ((name, card) for name, card in PRODUCTS.items() if card.has_speed)
    return {name: c for name, c in timed if c.cores == cores and c.chips >= chips}


def card_footprint(mxfp6: bool, mxint8_kv: bool) -> Footprint:
    """The bytes that a weight and an element of KV cache take on a card."""
    return Footprint(MXFP6_BYTES if mxfp6 else 2, 2, MXINT8_BYTES if mxint8_kv else 2)
