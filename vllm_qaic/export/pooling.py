"""The graphs of a model that embeds or classifies: for whole texts, or for chunks of one."""

import onnx_ir as ir
import torch
from transformers import PreTrainedModel, masking_utils

from vllm_qaic.export.attention import cached_attention
from vllm_qaic.export.markers import select_tokens
from vllm_qaic.export.recurrent import require_state_in_each_layer
from vllm_qaic.export.swap import swapped
from vllm_qaic.export.trace import Input, Traced, trace
from vllm_qaic.graph import names
from vllm_qaic.graph.state.wiring import wire


class _Pooled(Traced):
    """Gives a pooling model's last hidden states, or its classifier's logits."""

    def __init__(self, lm: PreTrainedModel, task: str) -> None:
        super().__init__(lm)
        types = [names.TOKEN_TYPE_IDS] if getattr(lm.config, "type_vocab_size", 0) > 1 else []
        self.inputs = dict.fromkeys([names.INPUT_IDS, names.ATTENTION_MASK, *types], Input())
        self.output = names.OUTPUT if task == "embed" else names.LOGITS

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        token_type_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        lm = self.lm
        given = dict(input_ids=input_ids, attention_mask=attention_mask)
        if token_type_ids is not None:
            given["token_type_ids"] = token_type_ids
        if self.output == names.OUTPUT:
            return lm(**given).last_hidden_state
        # A decoder scores each token. An encoder's head picks its own.
        if hasattr(lm, "score"):
            return lm.score(lm.base_model(**given).last_hidden_state)
        return lm(**given).logits


class _HiddenStates(Traced):
    """Gives a decoder's last hidden states where a model that generates gives logits."""

    output = names.LOGITS

    def __init__(self, lm: PreTrainedModel) -> None:
        super().__init__(lm)
        self.inputs = {names.INPUT_IDS: Input(), names.POSITION_IDS: Input()}

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
        positions = torch.where(position_ids < 0, 0, position_ids)
        result = self.lm(input_ids=input_ids, position_ids=positions, use_cache=False)
        return select_tokens(self, (result.last_hidden_state,))


def trace_chunked(lm: PreTrainedModel) -> ir.Model:
    """Trace a decoder with no head, and wire its KV cache."""
    with cached_attention(lm):
        model = trace(_HiddenStates(lm), lm)
    require_state_in_each_layer(model, lm)
    wire(model)
    return model


def trace_pooling(lm: PreTrainedModel, task: str) -> ir.Model:
    """Trace a model for whole texts. With no state, attention is the model's own."""
    lm.config.use_cache = False
    lm.set_attn_implementation("eager")
    # It would look at the mask's values, which the meta device does not have.
    with swapped(masking_utils, _ignore_bidirectional_mask_sdpa=lambda *_, **__: False):
        return trace(_Pooled(lm, task), lm.base_model)
