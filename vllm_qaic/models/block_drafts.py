"""A block draft, DFlash or DSpark, as a short Qwen3 of transformers' with a few modules added.

It drafts a whole block in one run. The block is the token that was just sampled, the anchor, and
then mask tokens. For each earlier position, its layers make their keys and values from the target's
hidden states there.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
from transformers import PreTrainedConfig

from vllm_qaic.graph import names

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The attribute of a config that holds a Block's fields.
BLOCK_FIELD = "qaic_block"
# The target's states are scaled down to this peak, so that their projection fits fp16.
_LARGEST_STATE = 64.0


class Block(NamedTuple):
    """What a block draft has beyond a `Head`."""

    # The tokens of a block. Its last `drafts` each give a draft.
    width: int
    drafts: int
    mask_token_id: int
    # Of DSpark's bias, which each draft gets from the one before. 0 for none.
    markov_rank: int = 0
    # Whether a token sees only the earlier ones of its block. None: only in a layer with a window.
    is_causal: bool | None = None

    def looks_ahead(self, window: int) -> bool:
        """Whether the block sees all of itself, in a layer that has this window."""
        return not (window if self.is_causal is None else self.is_causal)


def block_of(config: PreTrainedConfig) -> Block | None:
    """The block that a config describes, or None for any other model."""
    fields = getattr(config, BLOCK_FIELD, None)
    return Block(**fields) if fields else None


def block_inputs(config: PreTrainedConfig, block: Block) -> dict[str, int]:
    """Its inputs for each token beside the target's states, with their widths."""
    windows = (kind == "sliding_attention" for kind in config.layer_types)
    sees_ahead = any(map(block.looks_ahead, windows))
    return {names.IS_CONTEXT: 1} | ({names.LOOKAHEAD: 1} if sees_ahead else {})


class BlockModules(torch.nn.Module):
    """The projection of the target's states, and the two factors of the Markov bias."""

    def __init__(self, lm: "PreTrainedModel", block: Block, given_width: int) -> None:
        super().__init__()
        config = lm.config
        self.fc = torch.nn.Linear(given_width, config.hidden_size, bias=False)
        self.hidden_norm = type(lm.get_decoder().norm)(config.hidden_size, config.rms_norm_eps)
        if rank := block.markov_rank:
            logits_width = lm.get_output_embeddings().out_features
            self.markov_w1 = torch.nn.Embedding(config.vocab_size, rank)
            self.markov_w2 = torch.nn.Linear(rank, logits_width, bias=False)
            if logits_width != config.vocab_size:
                # The rows of the first factor again, by the draft's own ids.
                self.markov_by_draft = torch.nn.Embedding(logits_width, rank)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        """What every layer makes a context token's keys and values from."""
        # The norm undoes this.
        scale = (states.abs().amax(-1, keepdim=True) / _LARGEST_STATE).clamp(min=1)
        return self.hidden_norm(self.fc(states / scale))
