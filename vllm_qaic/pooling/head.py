"""The host's part of pooling, which turns a program's output into a request's result."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from vllm.model_executor.layers.pooler.activations import get_act_fn

from vllm_qaic.pooling.modules import Modules
from vllm_qaic.pooling.tasks import CLASSIFYING_TASKS, TOKEN_TASKS

if TYPE_CHECKING:
    from vllm import PoolingParams
    from vllm.config import ModelConfig

_POOLS = {
    "CLS": lambda states: states[0],
    "LAST": lambda states: states[-1],
    "MEAN": lambda states: states.mean(0, np.float64),
    "WEIGHTED_MEAN": lambda states: np.average(states, 0, range(1, len(states) + 1)),
    "MAX": lambda states: states.max(0),
}


class Head:
    """Pools if the program has not, then applies any Dense layers and the request's options."""

    def __init__(self, model: "ModelConfig", task: str, method: str, modules: Modules) -> None:
        self._modules = modules
        self._pool = _POOLS[method]
        self._pooler = model.pooler_config
        self._dense = [layer.layer().requires_grad_(False) for layer in modules.dense]
        self._activation = None
        if task in CLASSIFYING_TASKS:
            # A request may keep only some of a token's labels.
            self._activation = get_act_fn(model.hf_config, static_num_labels=task == "classify")

    def finish(
        self, output: np.ndarray, tokens: Sequence[int], params: "PoolingParams"
    ) -> torch.Tensor:
        """Make one text's embedding or scores from its row of the program's output.

        `output` is [width] if the program has pooled. Otherwise it is [tokens, width], with any
        padding at the end.
        """
        if output.ndim == 2:
            output = output[: len(tokens)]
            if params.task not in TOKEN_TASKS:
                output = self._pool(output)
            elif params.step_tag_id is not None:
                output = output[np.equal(tokens, params.step_tag_id)]
        vector = torch.tensor(output, dtype=torch.float32)
        for layer in self._dense:
            vector = layer(vector)
        if self._activation:
            if params.returned_token_ids:
                vector = vector[..., params.returned_token_ids]
            logits = (vector - (self._pooler.logit_mean or 0)) / (self._pooler.logit_sigma or 1)
            return self._activation(logits) if params.use_activation else logits
        saved = None if params.task == "token_embed" else self._modules.truncate_dim
        # A saved width comes after the model's own normalisation, and before one that is asked.
        first = params.dimensions or (None if self._modules.normalises else saved)
        vector = vector[..., :first]
        if params.use_activation:
            vector = torch.nn.functional.normalize(vector, dim=-1)
        return vector[..., : params.dimensions or saved].contiguous()
