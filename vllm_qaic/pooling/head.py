"""The host's part of pooling, which turns a program's output into a request's result."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from vllm.model_executor.layers.pooler.activations import get_act_fn

from vllm_qaic.pooling.modules import Modules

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
    """Pools if the program has not, then applies any Dense layers and the request's options."""

    def __init__(self, model: "ModelConfig", task: str, method: str, modules: Modules) -> None:
        self._modules = modules
        self._pool = _POOLS[method]
        self._pooler = model.pooler_config
        self._dense = [layer.layer().requires_grad_(False) for layer in modules.dense]
        self._activation = get_act_fn(model.hf_config) if task == "classify" else None

    def finish(self, output: np.ndarray, length: int, params: "PoolingParams") -> torch.Tensor:
        """Make one text's embedding or scores from its row of the program's output.

        `output` is [width] if the program has pooled. Otherwise it is [tokens, width], of which the
        first `length` are no padding.
        """
        if output.ndim == 2:
            tokens = output[:length]
            output = tokens if params.task == "token_embed" else self._pool(tokens)
        vector = torch.tensor(output)
        for layer in self._dense:
            vector = layer(vector)
        if self._activation:
            logits = (vector - (self._pooler.logit_mean or 0)) / (self._pooler.logit_sigma or 1)
            return self._activation(logits) if params.use_activation else logits
        saved = None if params.task == "token_embed" else self._modules.truncate_dim
        # A saved width comes after the model's own normalisation, and before one that is asked.
        first = params.dimensions or (None if self._modules.normalises else saved)
        vector = vector[..., :first]
        if params.use_activation:
            vector = torch.nn.functional.normalize(vector, dim=-1)
        return vector[..., : params.dimensions or saved].contiguous()
