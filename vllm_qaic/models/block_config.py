"""Read the config of a DFlash or DSpark draft, in each published form."""

import logging
from typing import Annotated, Any

import msgspec
from transformers import PreTrainedConfig, Qwen3Config

from vllm_qaic.errors import CheckpointError, ConfigError, UnsupportedError
from vllm_qaic.models.block_drafts import BLOCK_FIELD, Block
from vllm_qaic.models.draft_heads import Head

logger = logging.getLogger(f"vllm.{__name__}")

_OTHER_ARCHITECTURES = ("DFlash2DraftModel", "Gemma4DSparkModel", "K3DSparkModel")
# Each is implemented only with these values.
_FIXED = {
    "markov_head_type": ("vanilla",),
    "input_embedding_scale": (1,),
    "output_multiplier": (1,),
    "logit_scale": (1,),
    "final_logit_softcapping": (0,),
    "add_swa_attention_sink_bias": (False,),
}
_Count = Annotated[int, msgspec.Meta(ge=0)]
_TYPES = {
    **dict.fromkeys(("block_size", "mask_token_id", "markov_rank", "draft_vocab_size"), _Count),
    **dict.fromkeys(("target_layer_ids", "aux_hidden_state_layer_ids"), list[int]),
}
_SLIDING = "sliding_attention"


def read_block_draft(
    saved: dict[str, Any], method: str, drafts: int, target: PreTrainedConfig
) -> tuple[PreTrainedConfig, Head]:
    """The config of its layers, with a `Block` inside, and the head. `saved` is config.json."""
    fields = saved.get("transformer_layer_config", saved)
    options = saved | (saved.get("dflash_config") or {})
    options = {name: value for name, value in options.items() if value is not None}
    _check_types(options)
    _refuse_variants(options, fields.get("model_type", "qwen3"), method)
    config = _layer_config(fields, options)
    layers = _target_layers(options, config, target)
    block = _block(options, method, drafts)
    if block.mask_token_id >= target.vocab_size:
        raise ConfigError(
            f"The draft's mask_token_id={block.mask_token_id} is no token of the target."
        )
    if block.looks_ahead(1) and 0 < (config.sliding_window or 0) < block.width:
        raise UnsupportedError("The draft's sliding window is shorter than its block.")
    setattr(config, BLOCK_FIELD, block._asdict())
    vocab_size = options.get("draft_vocab_size", config.vocab_size)
    return config, Head(
        method,
        len(layers) * target.hidden_size,
        len(layers),
        vocab_size if vocab_size != config.vocab_size else 0,
        given_layers=layers,
    )


def _check_types(options: dict[str, Any]) -> None:
    for name in _TYPES.keys() & options.keys():
        try:
            msgspec.convert(options[name], _TYPES[name])
        except msgspec.ValidationError as error:
            raise CheckpointError(f"The draft's config.json has a bad {name}: {error}.") from None


def _refuse_variants(options: dict[str, Any], model_type: str, method: str) -> None:
    others = [name for name in options.get("architectures", ()) if name in _OTHER_ARCHITECTURES]
    if others or model_type not in ("qwen3", "llama"):
        raise UnsupportedError(
            f"The draft is a {(*others, model_type)[0]}. For {method}, use one with Qwen3 layers."
        )
    for name, values in _FIXED.items():
        if options.get(name, values[0]) not in values:
            raise UnsupportedError(
                f"The draft has {name}={options[name]!r}, which is not implemented."
            )
    if "mask_token_id" not in options:
        raise CheckpointError(
            f"The draft's config has no mask_token_id, so it is not for {method}."
        )
    if method == "dflash" and options.get("markov_rank"):
        raise ConfigError("The draft has a Markov head: set the method to dspark.")
    is_dflash = (
        options.get("architectures") == ["DFlashDraftModel"] and "markov_rank" not in options
    )
    if method == "dspark" and is_dflash:
        raise ConfigError("The draft is a DFlashDraftModel: set the method to dflash.")


def _layer_config(fields: dict[str, Any], options: dict[str, Any]) -> PreTrainedConfig:
    """The layers are Qwen3's, even where the config is a Llama target's."""
    own = {k: v for k, v in fields.items() if k not in ("model_type", "auto_map", "architectures")}
    # transformers would make masks that are not causal. The input `lookahead` does that here.
    own.pop("is_causal", None)
    if fields.get("model_type") == "llama" and not own.get("head_dim"):
        own["head_dim"] = own["hidden_size"] // own["num_attention_heads"]
    if options.get("use_swa") and _SLIDING not in (own.get("layer_types") or ()):
        own["layer_types"] = [_SLIDING] * own["num_hidden_layers"]
        options.setdefault("causal", False)
    if _SLIDING in (own.get("layer_types") or ()):
        window = options.get("swa_window_size", own.get("sliding_window"))
        if not window:
            raise CheckpointError("The draft has sliding layers, and no sliding_window.")
        own |= dict(sliding_window=window, use_sliding_window=True)
    return Qwen3Config(**own)


def _target_layers(
    options: dict[str, Any], config: PreTrainedConfig, target: PreTrainedConfig
) -> tuple[int, ...]:
    """The layers that the states enter. The authors' configs name those that they leave."""
    count = target.num_hidden_layers
    layers = options.get("aux_hidden_state_layer_ids")
    if layers is None:
        left = options.get("target_layer_ids") or _spread(config.num_hidden_layers, count)
        layers = [layer + 1 for layer in left]
    is_other = options.get("num_target_layers", count) != count
    if is_other or not all(0 <= layer <= count for layer in layers):
        raise ConfigError(
            f"The draft is not for a target with {count} layers. Choose one trained for it."
        )
    return tuple(layers)


def _spread(layers: int, target_layers: int) -> list[int]:
    """The authors' default: evenly from the target's second layer to its last but two."""
    if layers == 1:
        return [target_layers // 2]
    return [round(1 + at * (target_layers - 4) / (layers - 1)) for at in range(layers)]


def _block(options: dict[str, Any], method: str, drafts: int) -> Block:
    is_speculators = "speculators_model_type" in options
    # Without this, the anchor's own row predicts nothing.
    from_anchor = options.get("sample_from_anchor", method == "dspark" and not is_speculators)
    spare = 0 if from_anchor else 1
    most = options.get("block_size", drafts + spare) - spare
    if most < 1:
        raise CheckpointError(f"The draft's block_size={most + spare} leaves no room for a draft.")
    if drafts > most:
        logger.warning(
            "num_speculative_tokens is lowered to %d, which is the draft's whole block.", most
        )
        drafts = most
    is_causal = options.get("is_causal", options.get("causal"))
    if is_speculators and is_causal is None and options.get("sliding_window_non_causal", True):
        is_causal = False
    rank = options.get("markov_rank", 0)
    return Block(drafts + spare, drafts, options["mask_token_id"], rank, is_causal)
