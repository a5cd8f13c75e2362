"""Read a draft head's config in each published form, and check that it fits its target."""

import copy
from typing import TYPE_CHECKING, Any

import transformers
from transformers import PreTrainedConfig

from vllm_qaic.errors import CheckpointError, ConfigError, UnsupportedError
from vllm_qaic.graph.passes.hidden_states import FINAL
from vllm_qaic.model_files import read_bytes, read_json
from vllm_qaic.models.architectures import native_config
from vllm_qaic.models.block_config import read_block_draft
from vllm_qaic.models.draft_heads import BLOCK_METHODS, HEAD_FIELD, Head

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig, VllmConfig

_LAYER_CONFIGS = {"llama": "LlamaConfig", "qwen3": "Qwen3Config"}
# These keep their MTP layers after their last, and the others under `mtp.`.
AFTER_LAST_LAYER = ("deepseek_v3", "glm4_moe", "glm4_moe_lite")
_UNDER_PREFIX = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_COUNT_FIELDS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
_AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"


def read_head(vllm_config: "VllmConfig") -> PreTrainedConfig:
    """The config of the engine's head, with a `Head` inside. Raises unless it fits the target."""
    settings = vllm_config.speculative_config
    model = vllm_config.model_config
    target = native_config(model.hf_config).get_text_config()
    if settings.method == "mtp":
        if settings.model != model.model:
            raise UnsupportedError("An MTP head comes from the target's own files: remove `model`.")
        config, head = _mtp(target)
    else:
        saved = _saved_config(settings, model.hf_token)
        if settings.method in BLOCK_METHODS:
            config, head = _block_draft(settings, saved, target, model.hf_token)
        else:
            config, head = _eagle(settings, saved, target)
    config.tie_word_embeddings = False
    config.max_position_embeddings = max(config.max_position_embeddings, model.max_model_len)
    vars(config).pop("quantization_config", None)
    setattr(config, HEAD_FIELD, head._asdict())
    return config


def _mtp(target: PreTrainedConfig) -> tuple[PreTrainedConfig, Head]:
    kinds = (*AFTER_LAST_LAYER, *_UNDER_PREFIX)
    if target.model_type not in kinds:
        raise UnsupportedError(
            f"The method mtp is supported for {', '.join(kinds)}, and the model is "
            f"{target.model_type}. Use ngram, or an EAGLE head."
        )
    count = next(filter(None, (getattr(target, name, None) for name in _COUNT_FIELDS)), 1)
    if count > 1:
        raise UnsupportedError(f"The model has {count} MTP layers, and only one is supported.")
    config = copy.deepcopy(target)
    config.num_hidden_layers = 1
    # Its layer has full attention, and experts if the target has any.
    one_layer = dict(layer_types=["full_attention"], mlp_layer_types=["sparse"], mlp_only_layers=[])
    for name, value in (one_layer | dict(first_k_dense_replace=0, decoder_sparse_step=1)).items():
        if getattr(config, name, None) is not None:
            setattr(config, name, value)
    hides = target.model_type in AFTER_LAST_LAYER
    return config, Head("mtp", target.hidden_size, hides_first_token=hides)


def _saved_config(settings: "SpeculativeConfig", token: str | bool | None) -> dict[str, Any]:
    saved = read_json(settings.model, "config.json", settings.revision, token)
    if not isinstance(saved, dict):
        raise CheckpointError(f"The head {settings.model} has no config.json.")
    kind = saved.get("speculators_model_type")
    if kind not in (None, settings.method):
        raise ConfigError(f"{settings.model} is a head for {kind}, and not for {settings.method}.")
    return saved


def _block_draft(
    settings: "SpeculativeConfig",
    saved: dict[str, Any],
    target: PreTrainedConfig,
    token: str | bool | None,
) -> tuple[PreTrainedConfig, Head]:
    if read_bytes(settings.model, "mask_embedding.pt", settings.revision, token) is not None:
        raise UnsupportedError("The draft has a mask_embedding.pt, which is not implemented.")
    config, head = read_block_draft(saved, settings.method, settings.num_speculative_tokens, target)
    _require_same("vocab_size", config.vocab_size, target.vocab_size)
    width = saved.get("target_hidden_size") or config.hidden_size
    _require_same("hidden_size", width, target.hidden_size)
    return config, head


def _eagle(
    settings: "SpeculativeConfig", saved: dict[str, Any], target: PreTrainedConfig
) -> tuple[PreTrainedConfig, Head]:
    """The config of its layers, and the head."""
    kind = saved.get("speculators_model_type")
    fields = saved.get("transformer_layer_config", saved)
    if (model_type := fields.get("model_type", "llama")) not in _LAYER_CONFIGS:
        raise UnsupportedError(
            f"The head's layers are {model_type}. Supported are {' and '.join(_LAYER_CONFIGS)}."
        )
    own = {k: v for k, v in fields.items() if k not in ("model_type", "auto_map", "architectures")}
    config = getattr(transformers, _LAYER_CONFIGS[model_type])(**own)
    # speculators' checkpoints that leave this out were trained with it.
    options = {"norm_before_residual": bool(kind)} | saved | (saved.get("eagle_config") or {})
    if options.get("logit_scale") not in (None, 1):
        raise UnsupportedError("The head has logit_scale, which is not implemented.")
    _require_same("vocab_size", config.vocab_size, target.vocab_size)
    width = options.get("target_hidden_size") or config.hidden_size
    _require_same("hidden_size", width, target.hidden_size)
    if settings.method == "eagle":
        if "draft_vocab_size" in saved:
            raise ConfigError(f"{settings.model} is a head for eagle3, and not for eagle.")
        return config, Head("eagle", width)
    return config, _eagle3(options, config, target)


def _eagle3(options: dict[str, Any], config: PreTrainedConfig, target: PreTrainedConfig) -> Head:
    count = target.num_hidden_layers
    uses_aux = bool(options.get("use_aux_hidden_state", True))
    layers = tuple(options.get(_AUX_LAYERS) or (2, count // 2, count - 3)) if uses_aux else (FINAL,)
    if uses_aux and not all(type(layer) is int and 0 <= layer <= count for layer in layers):
        raise ConfigError(
            f"The head reads the target's layers {list(layers)}, and the target has {count}. "
            "Choose a head that was trained for it."
        )
    given_width = len(layers) * target.hidden_size
    if given_width < config.hidden_size or not (uses_aux or given_width == config.hidden_size):
        raise UnsupportedError("The head is wider than the target's states that it reads.")
    vocab_size = options.get("draft_vocab_size") or config.vocab_size
    return Head(
        "eagle3",
        given_width,
        len(layers),
        vocab_size if vocab_size != config.vocab_size else 0,
        uses_aux,
        norm_before_fc=uses_aux and bool(options.get("norm_before_fc")),
        fc_norm=uses_aux and bool(options.get("fc_norm")),
        norm_before_residual=bool(options["norm_before_residual"]),
        norm_output=bool(options.get("norm_output")),
        given_layers=layers,
    )


def _require_same(field: str, own: int, targets: int) -> None:
    if own != targets:
        raise ConfigError(
            f"The head is for a target with {field}={own}, and this one has {targets}. Choose a "
            "head that was trained for it."
        )
