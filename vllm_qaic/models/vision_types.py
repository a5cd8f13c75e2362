"""The vision-language families, and the inputs that each gives its decoder."""

from transformers import PreTrainedConfig

from vllm_qaic.graph import names

# Each has a row in tests/models/vision.py. Of any other such model, only the text part is served.
TILED_TYPES = frozenset({"idefics3", "llava", "gemma3"})
PATCHED_TYPES = frozenset({"qwen2_vl", "qwen2_5_vl", "qwen3_vl"})
VISION_TYPES = TILED_TYPES | PATCHED_TYPES
# How many patches a side of an image may have.
MAX_GRID_SIDE = 4096


def token_inputs(config: PreTrainedConfig) -> dict[str, int]:
    """The decoder's inputs for each token beside its id and position, with their widths."""
    if config.model_type not in VISION_TYPES:
        return {}
    # Qwen3-VL adds further features to its first layers.
    layers = 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", ()))
    inputs = {names.IMAGE_EMBEDS: layers * config.get_text_config().hidden_size, names.IS_IMAGE: 1}
    if config.model_type in PATCHED_TYPES:
        inputs[names.ROPE_OFFSETS] = 3
    return inputs | ({names.LOOKAHEAD: 1} if config.model_type == "gemma3" else {})
