"""The tensors of a checkpoint that the model does not load, and which of them are harmless."""

import re
from collections.abc import Iterable, Mapping

import torch
from transformers import PreTrainedConfig

from vllm_qaic.checkpoints.lazy import read
from vllm_qaic.models.pooling_types import COLBERT_ARCHITECTURES, COLBERT_PROJECTIONS
from vllm_qaic.models.text_models import ENCODER_PARTS

# Tables that a model works out for itself.
_TABLES = re.compile(
    r"(^|\.)(inv_freq|(cos|sin)_cached|embed_positions|position_ids|token_type_ids|masked_bias"
    r"|(attn|attention|transformer)\.bias|causal_mask)$"
)
# Heads that draft tokens, or that served in training.
_OTHER_HEADS = re.compile(r"(model\.)?(mtp|mtp_layers|medusa_heads?|v_head)\.")
# A pooling model may come from a checkpoint that was saved for another task.
_TASK_HEADS = re.compile(
    r"((bert|roberta|deberta|mpnet|electra|model)\.)?"
    r"(lm_head|embed_out|cls|pooler|classifier|score|qa_outputs|\w+_predictions|vocab_\w+"
    r"|head|decoder(?=\.(weight|bias)$))\."
)
# The scales of activations and of the KV cache, which keep the back end's formats.
_RUN_TIME_SCALES = re.compile(r"\.(input|output|activation|[qkv]|kv|prob)_(scale|zero_point)$")
_LAYER = re.compile(r"(?:^|\.)(?:layers?|h)\.(\d+)\.")


def unexplained(
    unused: Iterable[str],
    tensors: Mapping[str, torch.Tensor],
    config: PreTrainedConfig,
    task: str,
    saved_layers: int,
) -> list[str]:
    """The names in `unused` whose tensors may change an answer.

    `saved_layers` is the number of layers in config.json, before any override.
    """
    text = config.get_text_config()
    layers = text.num_hidden_layers
    # After those come the layers that predict further tokens, which only a proposer runs.
    drafting = getattr(text, "num_nextn_predict_layers", None) or 0
    spare = range(layers, max(layers, saved_layers) + drafting)

    # The host applies ColBERT's projection.
    is_colbert = not COLBERT_ARCHITECTURES.isdisjoint(config.architectures or ())

    def is_harmless(name: str) -> bool:
        layer = _LAYER.search(name)
        return bool(
            _TABLES.search(name)
            or _OTHER_HEADS.match(name)
            or _RUN_TIME_SCALES.search(name)
            or (task in ("embed", "classify", "token_classify") and _TASK_HEADS.match(name))
            or (is_colbert and name.partition(".")[0] in COLBERT_PROJECTIONS)
            or (layer and int(layer[1]) in spare and not ENCODER_PARTS.match(name))
            or _is_zero_bias(name, tensors)
        )

    return sorted(name for name in unused if not is_harmless(name))


def _is_zero_bias(name: str, tensors: Mapping[str, torch.Tensor]) -> bool:
    """Whether a tensor is a bias of zeros, which AutoGPTQ gives to every projection.

    transformers may have changed the start of the name.
    """
    if not name.endswith(".bias"):
        return False
    layer = _LAYER.search(name)
    tail = name[layer.start() :] if layer else name
    found = [name] if name in tensors else [n for n in tensors if n.endswith(tail)]
    return bool(found) and not any(read(tensors[n]).any() for n in found)
