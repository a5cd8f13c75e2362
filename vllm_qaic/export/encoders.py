"""Trace the vision and speech encoders that feed a decoder."""

import sys
from collections.abc import Sequence

import onnx_ir as ir
import torch
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)

from vllm_qaic.export.complex_numbers import Complex, real_arithmetic
from vllm_qaic.export.markers import mark, refuse_arguments
from vllm_qaic.export.swap import swapped
from vllm_qaic.export.trace import Input, Traced, trace
from vllm_qaic.graph import names
from vllm_qaic.models.architectures import WHISPER
from vllm_qaic.models.vision_types import VISION_TYPES, EncoderKind, merge_size, tile_side

_WHOLE = f"{names.OWN_DOMAIN}_whole"
# How many entries of a table of learnt positions make up that of one patch.
_NEIGHBOURS = {"bilinear": 4, "bicubic": 16}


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
        side = tile_side(lm.config)
        model = getattr(lm, "model", lm)
        shape = (names.BATCH_SIZE, lm.config.vision_config.num_channels, side, side)
        self.inputs = {names.PIXEL_VALUES: Input(shape, torch.float32)}
        if hasattr(model, "connector"):
            _fix_positions(model.vision_model.embeddings, shape[1:])
        if lm.config.model_type == "llama4":
            _simplify_llama4(lm.vision_model)
        if pool := getattr(getattr(model, "multi_modal_projector", None), "avg_pool", None):
            size = pool.kernel_size
            pool.forward = lambda x: (
                x.unflatten(3, (-1, size)).unflatten(2, (-1, size)).mean((3, 5))
            )

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        model = getattr(self.lm, "model", self.lm)
        # In these two families, get_image_features splits its result by the images' sizes.
        if hasattr(model, "connector"):
            return model.connector(model.vision_model(pixel_values).last_hidden_state)
        if self.lm.config.model_type.startswith("llava"):
            return self._llava(pixel_values)
        with real_arithmetic():
            return model.get_image_features(pixel_values, return_dict=True).pooler_output

    def _llava(self, pixel_values: torch.Tensor) -> torch.Tensor:
        model = self.lm.model
        config = self.lm.config
        states = model.vision_tower(pixel_values, output_hidden_states=True).hidden_states
        drops_class_token = config.vision_feature_select_strategy == "default"
        chosen = _chosen_layers(states, config)[:, int(drops_class_token) :]
        vectors = model.multi_modal_projector(chosen)
        if not hasattr(model, "image_newline"):
            return vectors
        return torch.cat([vectors, model.image_newline.expand(vectors.shape[0], 1, -1)], 1)


def _chosen_layers(states: Sequence[torch.Tensor], config: PreTrainedConfig) -> torch.Tensor:
    layers = config.vision_feature_layer
    return torch.cat([states[n] for n in ([layers] if isinstance(layers, int) else layers)], -1)


class _Rotation(Complex):
    """The angles of Llama 4's encoder, which it reshapes."""

    def view(self, *shape: int) -> Complex:
        """Reshape both parts."""
        return Complex(self.real.view(*shape), self.imag.view(*shape))


def _simplify_llama4(vision: torch.nn.Module) -> None:
    """Replace its complex table and its Unfold, which a card has neither of."""
    table = vision.rotary_emb._compute_freqs_ci(vision.config)
    rotary = vision.rotary_emb = torch.nn.Module()
    rotary.register_buffer("cos", table.real.contiguous())
    rotary.register_buffer("sin", table.imag.contiguous())
    rotary.forward = lambda _: _Rotation(rotary.cos, rotary.sin)
    for layer in vision.model.layers:
        # The trace of a stack of layers needs the states as the first argument.
        layer.register_forward_pre_hook(
            lambda _, __, given: ((given.pop("hidden_state"),), given), with_kwargs=True
        )
    patch = vision.config.patch_size

    def unfold(tiles: torch.Tensor) -> torch.Tensor:
        cut = tiles.unflatten(3, (-1, patch)).unflatten(2, (-1, patch))
        return cut.permute(0, 1, 3, 5, 2, 4).flatten(4).flatten(1, 3)

    vision.patch_embedding.unfold.forward = unfold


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
        self.inputs = _patch_inputs(visual.spatial_merge_size, embed.proj)
        if mode := VISION_TYPES[lm.config.model_type].interpolation:
            shape = (*self.inputs[names.SEGMENTS].shape[:-1], _NEIGHBOURS[mode])
            self.inputs[names.GRID_INDICES] = Input(shape)
            self.inputs[names.GRID_WEIGHTS] = Input(shape, torch.float32)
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
        whole, windows = map(_mask, segments.unbind(1))
        given = dict(position_ids=positions, cu_seqlens=whole)
        if grid and hasattr(visual, "embeddings"):
            # GLM's encoder takes no such inputs, and would sample its table by the image's size.
            learnt = (visual.embeddings.position_embedding(grid[0]) * grid[1][..., None]).sum(1)
            visual.embeddings.forward = lambda states, *_: states + learnt
        elif grid:
            given |= dict(interp_indices=grid[0], interp_weights=grid[1])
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


class _Pixtral(_Encoder):
    """Pixtral's encoder, with the same inputs as `_Patches`."""

    def __init__(self, lm: PreTrainedModel) -> None:
        super().__init__(lm)
        merge = lm.config.spatial_merge_size
        self.inputs = _patch_inputs(merge, lm.model.vision_tower.patch_conv)
        # The patches of a token are next to one another already.
        merger = lm.model.multi_modal_projector.patch_merger
        merger.forward = lambda states, _: merger.merging_layer(
            states.unflatten(0, (-1, merge**2)).transpose(1, 2).flatten(1)
        )

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        tower = self.lm.model.vision_tower
        pixels, positions, segments = (tensor.flatten(0, 2) for tensor in inputs)
        patches = torch.nn.functional.linear(pixels, tower.patch_conv.weight.flatten(1))
        states = [tower.ln_pre(patches[None])]
        angles = tower.rotary_emb(patches, positions)
        mask = _mask(segments[:, 0])
        for layer in tower.transformer.layers:
            states.append(layer(states[-1], None, position_embeddings=angles, cu_seq_lens_q=mask))
        chosen = _chosen_layers(states, self.lm.config)[0]
        return self.lm.model.multi_modal_projector(chosen, None)[None]


class _Gemma4(_Encoder):
    """Gemma 4's encoder, with the same inputs as `_Patches`. A token is the mean of its patches."""

    def __init__(self, lm: PreTrainedModel) -> None:
        super().__init__(lm)
        tower = lm.model.vision_tower
        self.inputs = _patch_inputs(merge_size(lm.config), tower.patch_embedder.input_proj)
        # The model scales the means up, beyond fp16, just before this norm. That comes to the same.
        lm.model.embed_vision.embedding_pre_projection_norm.variance_epsilon /= (
            tower.config.hidden_size
        )

    def layered(self) -> torch.nn.Module:
        return self.lm.model.vision_tower.encoder

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        tower = self.lm.model.vision_tower
        pixels, rows_first, segments = (tensor.flatten(0, 2) for tensor in inputs)
        positions = torch.stack([rows_first[:, 1], rows_first[:, 0]], 1)[None]
        states = tower.patch_embedder(pixels[None], positions, segments[None, :, 0] < 1)
        given = dict(
            position_embeddings=tower.encoder.rotary_emb(states, positions),
            position_ids=positions,
            cu_seq_lens_q=_mask(segments[:, 0]),
        )
        for layer in tower.encoder.layers:
            states = layer(states, **given)
        means = states.unflatten(1, (-1, inputs[0].shape[2])).mean(2)
        if tower.config.standardize:
            means = (means - tower.std_bias / tower.pooler.root_hidden_size) * tower.std_scale
        return self.lm.model.embed_vision(means)


def _patch_inputs(merge: int, embedding: torch.nn.Module) -> dict[str, Input]:
    by_patch = (1, names.SEQ_LEN, merge**2)
    return {
        names.PIXEL_VALUES: Input((*by_patch, embedding.weight[0].numel()), torch.float32),
        names.PATCH_POSITIONS: Input((*by_patch, 2)),
        names.SEGMENTS: Input((*by_patch, 2)),
    }


def _mask(segments: torch.Tensor) -> torch.Tensor:
    """The bias that keeps attention within each segment: [1, 1, patches, patches]."""
    return torch.where(segments[:, None] == segments, 0.0, -torch.inf)[None, None]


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
    any_size = {
        EncoderKind.PATCHES: _Patches,
        EncoderKind.WHOLE_IMAGE: _Pixtral,
        EncoderKind.BUDGETED_PATCHES: _Gemma4,
    }
    return any_size.get(VISION_TYPES[kind].encoder, _Tiles)(lm)


def trace_encoder(encoder: _Encoder) -> ir.Model:
    """Trace what `encoder_module` gave, with a WholeAttention node for each attention."""
    AttentionInterface.register(_WHOLE, _attention)
    AttentionMaskInterface.register(_WHOLE, lambda **_: None)
    encoder.lm.set_attn_implementation(_WHOLE)
    model = trace(encoder, encoder.layered())
    for node in model.graph:
        if node.op_type == names.WHOLE_ATTENTION and len(node.inputs) > 3:
            node.overload = names.BIASED
    return model


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None,
    **others: object,
) -> tuple[torch.Tensor, None]:
    bias = [others["cu_seq_lens_q"]] if "cu_seq_lens_q" in others else []
    rest = {
        k: v for k, v in others.items() if not k.startswith(("cu_seq", "max_length", "output_"))
    }
    refuse_arguments(f"The attention of {type(module).__name__}", rest | {"a mask": attention_mask})
    if (copies := query.shape[1] // key.shape[1]) > 1:
        key, value = (torch.stack([part] * copies, 2).flatten(1, 2) for part in (key, value))
    scale = float(query.shape[-1] ** -0.5 if scaling is None else scaling)
    attended = mark(names.WHOLE_ATTENTION, [query, key, value, *bias], scale=scale)
    return attended.transpose(1, 2), None
