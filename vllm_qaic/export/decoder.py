"""The graph of a model that generates text."""

import json

import numpy as np
import onnx_ir as ir
import torch
from transformers import PreTrainedModel

from vllm_qaic.export.attention import cached_attention
from vllm_qaic.export.block_drafts import block_logits, unroll_markov
from vllm_qaic.export.complex_numbers import real_arithmetic
from vllm_qaic.export.images import logits_with_images
from vllm_qaic.export.indexers import dense_attention
from vllm_qaic.export.markers import select_tokens
from vllm_qaic.export.query_scales import scaled_queries
from vllm_qaic.export.recurrent import require_state_in_each_layer, retained_recurrences
from vllm_qaic.export.trace import Input, Traced, trace
from vllm_qaic.graph import names
from vllm_qaic.graph.inputs import token_input
from vllm_qaic.graph.state.wiring import wire
from vllm_qaic.models.architectures import WHISPER
from vllm_qaic.models.block_drafts import block_of
from vllm_qaic.models.draft_heads import head_inputs
from vllm_qaic.models.size import projections
from vllm_qaic.models.vision_types import looks_ahead_only_in_windows, token_inputs


class _Logits(Traced):
    """Gives a decoder's logits, from token ids, positions and any other inputs for each token."""

    output = names.LOGITS

    def __init__(self, lm: PreTrainedModel) -> None:
        super().__init__(lm)
        self.inputs = {names.INPUT_IDS: Input(), names.POSITION_IDS: Input()}
        for name, width in (head_inputs(lm.config) or token_inputs(lm.config)).items():
            dtype = _torch_type(token_input(name, width).dtype)
            self.inputs[name] = Input((names.BATCH_SIZE, names.SEQ_LEN, width), dtype)

    def forward(
        self, input_ids: torch.Tensor, position_ids: torch.Tensor, *more: torch.Tensor
    ) -> torch.Tensor:
        lm = self.lm
        positions = torch.where(position_ids < 0, 0, position_ids)
        if more:
            by_name = dict(zip([*self.inputs][2:], more, strict=True))
            if names.GIVEN_STATES not in by_name:
                return logits_with_images(lm, input_ids, positions, by_name)
            if names.IS_CONTEXT in by_name:
                return block_logits(lm, input_ids, positions, by_name)
            states = lm.draft(lm.get_input_embeddings()(input_ids), positions, *more)
            return lm(inputs_embeds=states, position_ids=positions, use_cache=False).logits
        if lm.config.model_type != WHISPER:
            return lm(input_ids=input_ids, position_ids=positions, use_cache=False).logits
        # What cross-attention makes of this is dropped: the encoder's program gives the real thing.
        unused = lm.get_input_embeddings()(input_ids)
        given = dict(input_ids=input_ids, position_ids=positions, encoder_hidden_states=unused)
        return lm.get_output_embeddings()(lm.get_decoder()(**given, use_cache=False)[0])


def trace_decoder(lm: PreTrainedModel) -> ir.Model:
    """Trace a causal LM, and wire its state to the graph's inputs and outputs."""
    lm.get_output_embeddings().register_forward_pre_hook(select_tokens)
    if lm.config.model_type == WHISPER:
        for layer in lm.get_decoder().layers:
            layer.encoder_attn.encoder_length = lm.config.max_source_positions
    decoder = lm.get_decoder()
    with (
        cached_attention(lm),
        dense_attention(decoder),
        scaled_queries(decoder),
        retained_recurrences(decoder),
        real_arithmetic(),
    ):
        model = trace(_Logits(lm), decoder)
    require_state_in_each_layer(model, lm)
    model.metadata_props[names.PROJECTIONS] = json.dumps(list(projections(lm)))
    if block := block_of(lm.config):
        unroll_markov(model, block)
        wire(model, block.looks_ahead)
    else:
        needs_window = looks_ahead_only_in_windows(lm.config)
        wire(model, lambda window: bool(window) or not needs_window)
    return model


def _torch_type(dtype: type[np.generic]) -> torch.dtype:
    return getattr(torch, dtype.__name__)
