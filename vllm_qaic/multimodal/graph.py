"""Trace the vision and speech encoders that feed a decoder."""

import sys

import onnx_ir as ir
import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from vllm_qaic.export.markers import mark, refuse_arguments
from vllm_qaic.export.swap import swapped
from vllm_qaic.export.trace import Input, Traced, trace
from vllm_qaic.graph import names
from vllm_qaic.graph.ops.functions import add_functions
from vllm_qaic.models.architectures import WHISPER
from vllm_qaic.models.vision_types import PATCHED_TYPES

_WHOLE = f"{names.OWN_DOMAIN}_whole"


class _Encoder(Traced):
    """The encoder of a multimodal model, with the projection that follows it."""

    output = names.OUTPUT

    def layered(self) -> torch.nn.Module:
        """The submodule that holds the encoder's layers."""
        return self.lm.get_encoder("image")


class _Tiles(_Encoder):
    """A vision encoder for square tiles of one size: [batch, channels, side, side].

    It gives [batch, tokens, width].
    """

    def __init__(self, lm: PreTrainedModel) -> None:
        super().__init__(lm)
        vision = lm.config.vision_config
        model = lm.model
        shape = (names.BATCH_SIZE, vision.num_channels, vision.image_size, vision.image_size)
        self.inputs = {names.PIXEL_VALUES: Input(shape, torch.float32)}
        if hasattr(model, "connector"):
            _fix_positions(model.vision_model.embeddings, shape[1:])
        if pool := getattr(getattr(model, "multi_modal_projector", None), "avg_pool", None):
            side = pool.kernel_size
            pool.forward = lambda x: (
                x.unflatten(3, (-1, side)).unflatten(2, (-1, side)).mean((3, 5))
            )

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        model = self.lm.model
        config = self.lm.config
        if hasattr(model, "connector"):
            return model.connector(model.vision_model(pixel_values).last_hidden_state)
        if config.model_type != "llava":
            return model.multi_modal_projector(model.vision_tower(pixel_values).last_hidden_state)
        states = model.vision_tower(pixel_values, output_hidden_states=True).hidden_states
        layers = config.vision_feature_layer
        layers = [layers] if isinstance(layers, int) else layers
        chosen = torch.cat([states[n] for n in layers], -1)
        drops_class_token = config.vision_feature_select_strategy == "default"
        return model.multi_modal_projector(chosen[:, int(drops_class_token) :])


def _fix_positions(embeddings: torch.nn.Module, shape: tuple[int, ...]) -> None:
    """Make Idefics3's position ids a constant.

    It works them out from a mask. A tile is always whole, so one real call finds them.
    """
    side = embeddings.num_patches_per_side
    patches = embeddings.patch_embedding
    positions = embeddings.position_embedding

    def record(position_ids: torch.Tensor) -> int:
        embeddings.register_buffer("whole_tile", position_ids)
        return 0

    with (
        swapped(patches, forward=lambda _: torch.zeros(1, 1, side, side)),
        swapped(positions, forward=record),
    ):
        embeddings(torch.zeros(1, *shape), torch.ones(1, side, side, dtype=torch.bool))

    def forward(pixel_values: torch.Tensor, **_: object) -> torch.Tensor:
        return patches(pixel_values).flatten(2).transpose(1, 2) + positions(embeddings.whole_tile)

    embeddings.forward = forward


class _Patches(_Encoder):
    """A vision encoder for one image of any shape: [1, tokens, patches of a token, pixels].

    What transformers works out from the image's grid, the host gives as inputs. Padding and windows
    are a mask, so the patches keep their order.
    """

    def __init__(self, lm: PreTrainedModel) -> None:
        super().__init__(lm)
        visual = lm.model.visual
        embed = lm.model.visual.patch_embed
        by_patch = (1, names.SEQ_LEN, visual.spatial_merge_size**2)
        self.inputs = {
            names.PIXEL_VALUES: Input((*by_patch, embed.proj.weight[0].numel()), torch.float32),
            names.PATCH_POSITIONS: Input((*by_patch, 2)),
            names.SEGMENTS: Input((*by_patch, 2)),
        }
        if hasattr(visual, "pos_embed"):
            self.inputs[names.GRID_INDICES] = Input((*by_patch, 4))
            self.inputs[names.GRID_WEIGHTS] = Input((*by_patch, 4), torch.float32)
        # Its convolution covers a whole patch, so it is a matmul.
        embed.forward = lambda x: torch.nn.functional.linear(
            x, embed.proj.weight.flatten(1), embed.proj.bias
        )
        visual.permute_input_for_window_attn = lambda x, *_, **__: x

    def layered(self) -> torch.nn.Module:
        return self.lm.model.visual.blocks

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        visual = self.lm.model.visual
        pixels, positions, segments, *grid = (tensor.flatten(0, 2) for tensor in inputs)
        # These go where the lengths of packed sequences would, which attention is given.
        whole, windows = (
            torch.where(ids[:, None] == ids, 0.0, -torch.inf)[None, None]
            for ids in segments.unbind(1)
        )
        given = dict(position_ids=positions, cu_seqlens=whole)
        given |= dict(zip(("interp_indices", "interp_weights"), grid, strict=False))
        if hasattr(visual, "window_size"):
            given |= dict(window_index=positions, cu_window_seqlens=windows)
        with (
            # On flash attention's path, the model passes the masks on and does not split by them.
            swapped(
                sys.modules[type(visual).__module__],
                missing_ok=True,
                is_flash_attention_requested=lambda _: True,
                get_max_seqlen=lambda *_, **__: 0,
            ),
            # The patches were never sorted into windows, so there is no order to undo.
            swapped(torch, argsort=lambda _: slice(None)),
        ):
            result = visual(pixels, None, **given)
        return torch.cat([result.pooler_output, *result.get("deepstack_features", ())], -1)[None]


class _Speech(_Encoder):
    """Whisper's encoder, which gives the cross-attention KV: [batch, 2 * layers, tokens, width]."""

    def __init__(self, lm: PreTrainedModel) -> None:
        super().__init__(lm)
        shape = (names.BATCH_SIZE, lm.config.num_mel_bins, 2 * lm.config.max_source_positions)
        self.inputs = {names.INPUT_FEATURES: Input(shape, torch.float32)}

    def layered(self) -> torch.nn.Module:
        return self.lm.get_encoder()

    def forward(self, input_features: torch.Tensor) -> torch.Tensor:
        states = self.lm.get_encoder()(input_features).last_hidden_state
        layers = (layer.encoder_attn for layer in self.lm.get_decoder().layers)
        return torch.stack([f(states) for layer in layers for f in (layer.k_proj, layer.v_proj)], 1)


def encoder_module(lm: PreTrainedModel) -> _Encoder:
    """Wrap a multimodal model in the module that runs its encoder alone."""
    kind = lm.config.model_type
    if kind == WHISPER:
        return _Speech(lm)
    return _Patches(lm) if kind in PATCHED_TYPES else _Tiles(lm)


def trace_encoder(encoder: _Encoder) -> ir.Model:
    """Trace what `encoder_module` gave, with a WholeAttention node for each attention."""
    AttentionInterface.register(_WHOLE, _attention)
    AttentionMaskInterface.register(_WHOLE, lambda **_: None)
    encoder.lm.set_attn_implementation(_WHOLE)
    model = trace(encoder, encoder.layered())
    for node in model.graph:
        if node.op_type == names.WHOLE_ATTENTION and len(node.inputs) > 3:
            node.overload = names.BIASED
    add_functions(model)
    return model


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float,
    **others: object,
) -> tuple[torch.Tensor, None]:
    bias = [others["cu_seq_lens_q"]] if "cu_seq_lens_q" in others else []
    rest = {
        k: v for k, v in others.items() if not k.startswith(("cu_seq", "max_length", "output_"))
    }
    refuse_arguments(f"The attention of {type(module).__name__}", rest | {"a mask": attention_mask})
    attended = mark(names.WHOLE_ATTENTION, [query, key, value, *bias], scale=float(scaling))
    return attended.transpose(1, 2), None
