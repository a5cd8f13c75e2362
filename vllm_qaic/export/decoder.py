"""The graph of a model that generates text."""

import contextlib

import numpy as np
import onnx_ir as ir
import torch
from transformers import PreTrainedModel

from vllm_qaic.errors import UnsupportedError
from vllm_qaic.export.attention import cached_attention
from vllm_qaic.export.complex_numbers import real_arithmetic
from vllm_qaic.export.markers import select_tokens
from vllm_qaic.export.recurrent import retained_recurrences
from vllm_qaic.export.trace import Input, Traced, trace
from vllm_qaic.graph import names
from vllm_qaic.graph.inputs import token_input
from vllm_qaic.graph.state.wiring import wire
from vllm_qaic.models.architectures import WHISPER, text_config, token_inputs


class _Logits(Traced):
    """Gives a decoder's logits, from token ids, positions and any inputs for images."""

    output = names.LOGITS

    def __init__(self, lm: PreTrainedModel) -> None:
        super().__init__(lm)
        self.inputs = {names.INPUT_IDS: Input(), names.POSITION_IDS: Input()}
        for name, width in token_inputs(lm.config).items():
            dtype = _torch_type(token_input(name, width).dtype)
            self.inputs[name] = Input((names.BATCH_SIZE, names.SEQ_LEN, width), dtype)

    def forward(
        self, input_ids: torch.Tensor, position_ids: torch.Tensor, *more: torch.Tensor
    ) -> torch.Tensor:
        lm = self.lm
        positions = torch.where(position_ids < 0, 0, position_ids)
        if more:
            by_name = dict(zip([*self.inputs][2:], more, strict=True))
            return self._with_images(input_ids, positions, by_name)
        if lm.config.model_type != WHISPER:
            return lm(input_ids=input_ids, position_ids=positions, use_cache=False).logits
        # What cross-attention makes of this is dropped: the encoder's program gives the real thing.
        unused = lm.get_input_embeddings()(input_ids)
        given = dict(input_ids=input_ids, position_ids=positions, encoder_hidden_states=unused)
        return lm.get_output_embeddings()(lm.get_decoder()(**given, use_cache=False)[0])

    def _with_images(
        self, input_ids: torch.Tensor, positions: torch.Tensor, given: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        lm = self.lm
        text = lm.get_input_embeddings()(input_ids)
        image, *deeper = given[names.IMAGE_EMBEDS].split(text.shape[-1], dim=-1)
        if names.ROPE_OFFSETS in given:
            positions = positions[None] + given[names.ROPE_OFFSETS].permute(2, 0, 1)
        with contextlib.ExitStack() as hooks:
            for layer, features in zip(lm.get_decoder().layers, deeper, strict=False):
                hooks.enter_context(layer.register_forward_hook(lambda _, __, x, f=features: x + f))
            embeds = torch.where(given[names.IS_IMAGE] > 0, image, text)
            return lm(inputs_embeds=embeds, position_ids=positions, use_cache=False).logits


def trace_decoder(lm: PreTrainedModel) -> ir.Model:
    """Trace a causal LM, and wire its state to the graph's inputs and outputs."""
    lm.get_output_embeddings().register_forward_pre_hook(select_tokens)
    if lm.config.model_type == WHISPER:
        for layer in lm.get_decoder().layers:
            layer.encoder_attn.encoder_length = lm.config.max_source_positions
    with cached_attention(lm), retained_recurrences(lm.get_decoder()), real_arithmetic():
        model = trace(_Logits(lm), lm.get_decoder())
    kinds = [node.op_type for node in model.graph]
    # A layer that looks back in some other way would forget all but the tokens of one run.
    looking_back = sum(map(kinds.count, (names.ATTENTION, names.RECURRENCE, names.CONVOLUTION)))
    if names.ATTENTION not in kinds or looking_back < text_config(lm.config).num_hidden_layers:
        raise UnsupportedError(
            f"In this release of transformers, {type(lm).__name__} has layers that do not use "
            "its attention interface or its shared recurrent functions."
        )
    wire(model)
    return model


def _torch_type(dtype: type[np.generic]) -> torch.dtype:
    return getattr(torch, dtype.__name__)
