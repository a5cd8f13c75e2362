"""The cards' published figures, for planning where there is no chip to ask."""

from typing import NamedTuple

from vllm_qaic.backends.protocol import Footprint
from vllm_qaic.graph.microscaling import MXFP6_BYTES, MXINT8_BYTES


class Product(NamedTuple):
    """A model of card. Cores, memory (bytes) and bandwidth (bytes a second) are one chip's."""

    title: str
    chips: int
    cores: int
    memory: int
    bandwidth: float


PRODUCTS = {
    "standard": Product("AI 100 Standard", 1, 14, 16_000 * 2**20, 137e9),
    "pro": Product("AI 100 Pro", 1, 16, 32_000 * 2**20, 137e9),
    "ultra": Product("AI 100 Ultra", 4, 16, 32_000 * 2**20, 137e9),
    "080-ultra": Product("AI 080 Ultra", 4, 8, 32_000 * 2**20, 137e9),
}


def titles_for(cores: int, chips: int) -> list[str]:
    """The cards that such chips may be. A container may see only some of a card's chips."""
    return [card.title for card in PRODUCTS.values() if card.cores == cores and card.chips >= chips]


def card_footprint(mxfp6: bool, mxint8_kv: bool) -> Footprint:
    """The bytes that a weight and an element of KV cache take on a card."""
    return Footprint(MXFP6_BYTES if mxfp6 else 2, 2, MXINT8_BYTES if mxint8_kv else 2)
