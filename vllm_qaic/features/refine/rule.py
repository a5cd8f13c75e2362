"""How many channels `mxfp6_refine` corrects."""

from vllm_qaic.graph.microscaling import BLOCK
from vllm_qaic.models.info import ModelInfo

# A down projection's inputs are less uneven, and a block of it is a smaller share of its bytes.
_BLOCKS_OF_WIDE_INPUT = 3


def channel_counts(model: ModelInfo) -> dict[str, int]:
    """How many channels of each linear module are corrected, in whole blocks."""
    wide = 2 * model.size.hidden_size
    return {
        name: BLOCK * min(depth // BLOCK, _BLOCKS_OF_WIDE_INPUT if depth >= wide else 1)
        for name, (depth, _) in model.linears.items()
        if depth >= BLOCK
    }


def added_weights(model: ModelInfo) -> int:
    """How many more matmul weights a refined program has."""
    return sum(count * model.linears[name][1] for name, count in channel_counts(model).items())
