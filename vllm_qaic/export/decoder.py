"""The graph of a model that generates text."""

from typing import Any

import onnx_ir as ir
import torch

from vllm_qaic.errors import UnsupportedError
from vllm_qaic.export.attention import cached_attention
from vllm_qaic.export.markers import select_tokens
from vllm_qaic.export.recurrent import retained_recurrences
from vllm_qaic.export.trace import Input, Traced, trace
from vllm_qaic.export.wiring import wire
from vllm_qaic.graph import names


class _Logits(Traced):
    inputs = {names.INPUT_IDS: Input(), names.POSITION_IDS: Input()}  # noqa: RUF012
    output = names.LOGITS

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
        positions = torch.where(position_ids < 0, 0, position_ids)
        return self.lm(input_ids=input_ids, position_ids=positions, use_cache=False).logits


def trace_decoder(lm: Any) -> ir.Model:
    lm.get_output_embeddings().register_forward_pre_hook(select_tokens)
    with cached_attention(lm), retained_recurrences(lm.get_decoder()):
        model = trace(_Logits(lm), lm.get_decoder())
    kinds = [node.op_type for node in model.graph]
    # A layer that looks back in some other way would forget all but the tokens of one run.
    looking_back = sum(map(kinds.count, (names.ATTENTION, names.RECURRENCE, names.CONVOLUTION)))
    if names.ATTENTION not in kinds or looking_back < lm.config.get_text_config().num_hidden_layers:
        raise UnsupportedError(
            f"In this release of transformers, {type(lm).__name__} has layers that do not use "
            "its attention interface or its shared recurrent functions."
        )
    wire(model)
    return model
