"""Estimate a card's power from the share of its time that it spends on each phase."""

from vllm_qaic.cost.products import Product

# Shares of a card's rated power. An Ultra, rated for 150 W, has idled at 48 W and decoded at 120 to
# 130. A long prefill has peaked at 164 W (Nouman945/qaic-llm-benchmark), and a 70B model has
# averaged 148 (arXiv 2507.00418). No figure is published for another card.
_IDLE = 48 / 150
_DECODE = 125 / 150
_PREFILL = 1


def chip_watts(product: Product, prefill: float = 0, decode: float = 0) -> float:
    """The mean power of one chip that spends these shares of its time so, and idles otherwise."""
    busy = prefill * (_PREFILL - _IDLE) + decode * (_DECODE - _IDLE)
    return product.watts * (_IDLE + busy / max(1, prefill + decode))
