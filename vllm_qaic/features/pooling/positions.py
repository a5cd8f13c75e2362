"""How long an input a pooling model can take."""

import torch
from transformers import PreTrainedConfig

from vllm_qaic.models.architectures import meta_model


def longest_input(config: PreTrainedConfig, task: str) -> int | None:
    """How many tokens a model's learnt positions cover, or None if it has none.

    RoBERTa and MPNet count their positions from past the id of the padding token.
    """
    embeddings = getattr(meta_model(config, task).base_model, "embeddings", None)
    table = getattr(embeddings, "position_embeddings", None)
    if not isinstance(table, torch.nn.Embedding):
        return None
    return table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1)
