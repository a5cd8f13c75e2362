"""The cards' published figures, for planning where there is no chip to ask."""

from typing import NamedTuple

from vllm_qaic.backends.protocol import Footprint
from vllm_qaic.graph.microscaling import MXFP6_BYTES, MXINT8_BYTES


class Product(NamedTuple):
    """Cores, memory (bytes) and bandwidth (bytes a second) are those of one chip."""

    chips: int
    cores: int
    memory: int
    bandwidth: float


PRODUCTS = {
    "standard": Product(1, 14, 16_000 * 2**20, 137e9),
    "pro": Product(1, 16, 32_000 * 2**20, 137e9),
    "ultra": Product(4, 16, 32_000 * 2**20, 137e9),
}


def card_footprint(mxfp6: bool, mxint8_kv: bool) -> Footprint:
    return Footprint(MXFP6_BYTES if mxfp6 else 2, 2, MXINT8_BYTES if mxint8_kv else 2)
