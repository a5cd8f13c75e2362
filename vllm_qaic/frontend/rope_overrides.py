"""Make `hf_overrides` of RoPE mean what the same edit of config.json would.

transformers keeps all of RoPE in one dict. vLLM would replace that dict and lose `rope_theta`, or
set an older field that nothing reads.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedConfig
from vllm.transformers_utils.config import get_config, patch_rope_parameters

from vllm_qaic.errors import CheckpointError, ConfigError
from vllm_qaic.model_files import read_json
from vllm_qaic.models.rope_config import rope_sets

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs

# The form of `hf_overrides` that is a function.
_Edit = Callable[[PreTrainedConfig], PreTrainedConfig]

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


def complete_rope_overrides(args: "EngineArgs") -> dict[str, Any] | _Edit:
    """The `hf_overrides` of the engine's arguments, with RoPE as one whole `rope_parameters`."""
    if callable(args.hf_overrides):
        return functools.partial(_call, args.hf_overrides, _complete(args, {}))
    return _complete(args, args.hf_overrides or {})


def _call(function: _Edit, from_file: dict[str, Any], config: PreTrainedConfig) -> PreTrainedConfig:
    """Call a user's function, and apply what it does to RoPE as a dict's overrides would be."""
    text = config.get_text_config()
    # vLLM also calls this with an empty config, to learn the model's type.
    if config.model_type.startswith("dummy_"):
        with contextlib.suppress(AttributeError):
            return function(config)
        return config
    if not rope_sets(text):
        return function(config)
    text.update(copy.deepcopy(from_file.get("text_config", from_file)))
    before = copy.deepcopy(vars(text))
    config = function(config)
    text = config.get_text_config()
    after = vars(text)
    changed = (n for n in (*_SCALINGS, *_OLDER) if n in after and after[n] != before.get(n))
    if given := {name: after[name] for name in changed}:
        text.rope_parameters = before["rope_parameters"]
        _apply(text, given)
    return config


def _edits_in_file(
    args: "EngineArgs", given: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """config.json's `rope_parameters`, and a `rope_scaling` that was added beside them.

    transformers would take that for the whole of RoPE, and pass over an older field's value.
    """
    model = str(args.hf_config_path or args.model)
    saved = read_json(model, "config.json", args.revision, args.hf_token) or {}
    saved = saved.get("text_config") or saved
    rope = saved.get("rope_parameters")
    if not (rope and isinstance(rope, dict)):
        return {}, {}
    for older, (name, layer) in _OLDER.items():
        for_layer = rope.get(layer) or (rope if layer == "full_attention" else {})
        present = for_layer.get(name)
        if older not in given and present is not None and saved.get(older) not in (None, present):
            raise CheckpointError(
                f"config.json has {older}={saved[older]}, and {name}={present} in its "
                "rope_parameters. Keep one of them."
            )
    scaling = saved.get("rope_scaling")
    return (rope, {"rope_scaling": scaling}) if scaling and scaling != rope else ({}, {})


def _complete(args: "EngineArgs", original: dict[str, Any]) -> dict[str, Any]:
    overrides = copy.deepcopy(original)
    inner: dict[str, Any] = overrides.get("text_config") or {}
    given = {
        name: section.pop(name)
        for section in (overrides, inner)
        for name in (*_SCALINGS, *_OLDER)
        if name in section
    }
    saved_rope, edits = _edits_in_file(args, given)
    given = edits | given
    if not given:
        return original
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
    text.rope_parameters = saved_rope or getattr(text, "rope_parameters", None)
    if not rope_sets(text):
        raise ConfigError(f"hf_overrides has {next(iter(given))}, which {text.model_type} lacks.")
    try:
        _apply(text, given)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ConfigError(f"The RoPE settings in hf_overrides are wrong: {error}") from None
    section["rope_parameters"] = text.rope_parameters
    return overrides


def _apply(text: PreTrainedConfig, given: dict[str, Any]) -> None:
    """Merge the overrides into the text config's `rope_parameters`, for each type of layer."""
    for kind, rope in rope_sets(text).items():
        before = dict(rope)
        for scaling in (given[name] or {} for name in _SCALINGS if name in given):
            by_layer = any(isinstance(value, dict) for value in scaling.values())
            if kind in scaling or (not by_layer and kind in (None, "full_attention")):
                rope.clear()
                rope.update({name: before[name] for name in _KEPT if name in before})
                # transformers writes None for a `rope_theta` that it was not given.
                rope.update({n: v for n, v in scaling.get(kind, scaling).items() if v is not None})
            elif by_layer and kind is None:
                raise ValueError("this model has one RoPE for all its layers")
        for older, (name, layer) in _OLDER.items():
            if older in given and layer == (kind or "full_attention"):
                rope[name] = given[older]
    patch_rope_parameters(text)
