"""How a vision-language decoder takes its inputs for each token."""

import contextlib

import torch
from transformers import PreTrainedModel

from vllm_qaic.graph import names


def logits_with_images(
    lm: PreTrainedModel,
    input_ids: torch.Tensor,
    positions: torch.Tensor,
    given: dict[str, torch.Tensor],
) -> torch.Tensor:
    """Run the decoder, with the vectors of images in place of their tokens' embeddings."""
    text = lm.get_input_embeddings()(input_ids)
    image, *deeper = given[names.IMAGE_EMBEDS].split(text.shape[-1], dim=-1)
    if names.ROPE_OFFSETS in given:
        positions = positions[None] + given[names.ROPE_OFFSETS].permute(2, 0, 1)
    with contextlib.ExitStack() as hooks:
        for layer, features in zip(lm.get_decoder().layers if deeper else (), deeper, strict=False):
            hooks.enter_context(layer.register_forward_hook(lambda _, __, x, f=features: x + f))
        embeds = torch.where(given[names.IS_IMAGE] > 0, image, text)
        more = {}
        if getattr(lm.config.get_text_config(), "hidden_size_per_layer_input", 0):
            # In Gemma 4 each layer looks the token up too, and an image counts as padding.
            padding = lm.config.get_text_config().pad_token_id
            ids = torch.where(given[names.IS_IMAGE][..., 0] > 0, padding, input_ids)
            more["per_layer_inputs"] = lm.get_decoder().get_per_layer_inputs(ids, None)
        return lm(inputs_embeds=embeds, position_ids=positions, use_cache=False, **more).logits
