"""Make `hf_overrides` of RoPE mean what the same edit of config.json would.

transformers keeps all of RoPE in one dict. vLLM would replace that dict and lose `rope_theta`, or
set an older field that nothing reads.
"""

import copy
from typing import Any

from vllm.transformers_utils.config import get_config, patch_rope_parameters

from vllm_qaic.errors import ConfigError
from vllm_qaic.models.rope_config import rope_sets

_SCALINGS = ("rope_scaling", "rope_parameters")
# Older fields, with the present name and the type of layer to which each applies.
_OLDER = {
    "rope_theta": ("rope_theta", "full_attention"),
    "rotary_emb_base": ("rope_theta", "full_attention"),
    "rope_local_base_freq": ("rope_theta", "sliding_attention"),
    "partial_rotary_factor": ("partial_rotary_factor", "full_attention"),
    "rotary_pct": ("partial_rotary_factor", "full_attention"),
}
# These belong to the model, whatever its scaling.
_KEPT = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def complete_rope_overrides(args: Any) -> Any:
    """The `hf_overrides` of the engine's arguments, with RoPE as one whole `rope_parameters`."""
    if not isinstance(args.hf_overrides, dict):
        return args.hf_overrides
    overrides: dict[str, Any] = copy.deepcopy(args.hf_overrides)
    inner: dict[str, Any] = overrides.get("text_config") or {}
    given = {
        name: section.pop(name)
        for section in (overrides, inner)
        for name in (*_SCALINGS, *_OLDER)
        if name in section
    }
    if not given:
        return args.hf_overrides
    config = get_config(
        args.hf_config_path or args.model,
        args.trust_remote_code,
        args.revision,
        args.code_revision,
        args.config_format,
        token=args.hf_token,
    )
    text = config.get_text_config()
    section = overrides if text is config else overrides.setdefault("text_config", inner)
    text.update({name: value for name, value in section.items() if not isinstance(value, dict)})
    if not rope_sets(text):
        raise ConfigError(f"hf_overrides has {next(iter(given))}, which {text.model_type} lacks.")
    try:
        _apply(text, given)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ConfigError(f"The RoPE settings in hf_overrides are wrong: {error}") from None
    section["rope_parameters"] = text.rope_parameters
    return overrides


def _apply(text: Any, given: dict[str, Any]) -> None:
    for kind, rope in rope_sets(text).items():
        before = dict(rope)
        for scaling in (given[name] or {} for name in _SCALINGS if name in given):
            by_layer = any(isinstance(value, dict) for value in scaling.values())
            if kind in scaling or (not by_layer and kind in (None, "full_attention")):
                rope.clear()
                rope.update({name: before[name] for name in _KEPT if name in before})
                rope.update(scaling.get(kind, scaling))
            elif by_layer and kind is None:
                raise ValueError("this model has one RoPE for all its layers")
        for older, (name, layer) in _OLDER.items():
            if older in given and layer == (kind or "full_attention"):
                rope[name] = given[older]
    patch_rope_parameters(text)
