"""What the host does with one text's share of a program's output."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from vllm.model_executor.layers.pooler.activations import get_act_fn

from vllm_qaic.pooling.modules import Dense

if TYPE_CHECKING:
    from vllm import PoolingParams
    from vllm.config import ModelConfig

_POOLS = {
    "CLS": lambda states: states[0],
    "LAST": lambda states: states[-1],
    "MEAN": lambda states: states.mean(0),
    "MAX": lambda states: states.max(0),
}


class Head:
    def __init__(
        self, model: "ModelConfig", task: str, method: str, dense: Sequence[Dense]
    ) -> None:
        self._pool, self._pooler = _POOLS[method], model.pooler_config
        self._dense = [layer.layer().requires_grad_(False) for layer in dense]
        self._activation = get_act_fn(model.hf_config) if task == "classify" else None

    def finish(self, output: np.ndarray, length: int, params: "PoolingParams") -> torch.Tensor:
        if output.ndim == 2:
            tokens = output[:length]
            output = tokens if params.task == "token_embed" else self._pool(tokens)
        vector = torch.tensor(output)
        if self._activation:
            logits = (vector - (self._pooler.logit_mean or 0)) / (self._pooler.logit_sigma or 1)
            return self._activation(logits) if params.use_activation else logits
        for layer in self._dense:
            vector = layer(vector)
        vector = vector[..., : params.dimensions].contiguous()
        return torch.nn.functional.normalize(vector, dim=-1) if params.use_activation else vector
