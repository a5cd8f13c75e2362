"""The host's part of pooling, which turns a program's output into a request's result."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from vllm.model_executor.layers.pooler.activations import get_act_fn

from vllm_qaic.features.pooling.dense import build_layer
from vllm_qaic.features.pooling.layout import layout_of
from vllm_qaic.features.pooling.modules import Pooling
from vllm_qaic.features.pooling.tasks import CLASSIFYING_TASKS, TOKEN_TASKS

if TYPE_CHECKING:
    from vllm import PoolingParams
    from vllm.config import ModelConfig

# Each takes a text's states [tokens, width], and the index of the first token to pool.
_POOLS = {
    "CLS": lambda states, first: states[first],
    "LAST": lambda states, first: states[-1],
    "MEAN": lambda states, first: states[first:].mean(0, np.float64),
    "WEIGHTED_MEAN": lambda states, first: np.average(
        states[first:], 0, range(first + 1, len(states) + 1)
    ),
    "MAX": lambda states, first: states[first:].max(0),
}


class Head:
    """Pools if the program has not, then applies any Dense layers and the request's options."""

    def __init__(self, model: "ModelConfig", pooling: Pooling) -> None:
        task = pooling.task
        self._modules = modules = pooling.modules
        self._method = pooling.method
        self._pooler = model.pooler_config
        self._dense = [build_layer(layer).requires_grad_(False) for layer in modules.dense]
        self._activation = None
        if task in CLASSIFYING_TASKS:
            config = copy.copy(model.hf_config)
            if modules.activation:
                # vLLM looks here, unless config.json has a problem_type.
                config.sentence_transformers = {"activation_fn": modules.activation}
                config.problem_type = None
            # A request may keep only some of a token's labels.
            self._activation = get_act_fn(config, static_num_labels=task == "classify")

    def finish(
        self, output: np.ndarray, tokens: Sequence[int], params: "PoolingParams"
    ) -> torch.Tensor:
        """Make one text's embedding or scores from its row of the program's output.

        `output` is [width] if the program has pooled. Otherwise it is [tokens, width], with any
        padding at the end.
        """
        if output.ndim == 2:
            output = output[: len(tokens)]
            layout = layout_of(params)
            if params.task not in TOKEN_TASKS:
                has_prompt = list(tokens[: len(layout.prompt)]) == layout.prompt
                output = self._pool(output, len(layout.prompt) * has_prompt)
            elif params.step_tag_id is not None:
                output = output[np.equal(tokens, params.step_tag_id)]
            elif layout.skipped:
                output = output[~np.isin(tokens, layout.skipped)]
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

    def _pool(self, states: np.ndarray, first: int) -> np.ndarray:
        if first < len(states):
            return _POOLS[self._method](states, first)
        # The text is all prompt, and this is what sentence-transformers then gives.
        return states[0] if self._method == "CLS" else np.zeros_like(states[0])
