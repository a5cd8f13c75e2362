"""Read from a checkpoint the layers that the host applies to a program's hidden states."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import safetensors.torch
import torch

from vllm_qaic.checkpoints.dense import Dense
from vllm_qaic.checkpoints.find import find_checkpoint
from vllm_qaic.checkpoints.lazy import read_stored
from vllm_qaic.checkpoints.weight_files import list_tensors
from vllm_qaic.errors import CheckpointError, ConfigError, UnsupportedError
from vllm_qaic.models.architectures import meta_model
from vllm_qaic.models.pooling_heads import label_tokens, reward_labels
from vllm_qaic.models.pooling_types import COLBERT_PROJECTIONS

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

_DIFFERENCE = "from_2_way_softmax"
_EACH_TOKEN = "no_post_processing"


class HeadWeights:
    """A checkpoint's tensors, of which only a head's are read. `width` is the hidden size."""

    def __init__(self, vllm_config: "VllmConfig", width: int) -> None:
        if vllm_config.load_config.load_format == "dummy":
            raise UnsupportedError(
                "This model's head is read from its checkpoint: remove load_format='dummy'."
            )
        self._model = vllm_config.model_config
        self._width = width
        files = find_checkpoint(vllm_config, self._model).files
        self._tensors: Mapping[str, torch.Tensor] = list_tensors(files)

    def projection(self, saved: tuple[Dense, ...]) -> tuple[Dense, ...]:
        """ColBERT's projection: the checkpoint's, or else the Dense modules that are `saved`."""
        found = [name for name in COLBERT_PROJECTIONS if f"{name}.weight" in self._tensors]
        if saved and not found:
            return saved
        own = self._linear((found or COLBERT_PROJECTIONS)[0], self._width)
        if len(found) > 1 or (saved and not _are_alike(own, saved)):
            raise CheckpointError(f"{self._model.model} has two different projections. Keep one.")
        return (own,)

    def classifier(self) -> tuple[Dense, ...]:
        """The layers from a token's hidden state to the logits of its labels."""
        width = self._width
        if labels := reward_labels(self._model):
            inner = self._linear("score.0", width, width, "ReLU")
            return (inner, self._linear("score.2", width, labels))
        if label_tokens(self._model) is not None:
            return (self._from_lm_head(),)
        labels = self._model.hf_config.num_labels
        if "classifier.out_proj.weight" in self._tensors:
            inner = self._linear("classifier.dense", width, width, "Tanh")
            return (inner, self._linear("classifier.out_proj", width, labels))
        # As in vLLM, an encoder's tokens skip the pooler that its first token goes through.
        name = "classifier" if "classifier.weight" in self._tensors else "score"
        return (self._linear(name, width, labels),)

    def _from_lm_head(self) -> Dense:
        ids = _label_ids(self._model)
        lm = meta_model(self._model.hf_config)
        head = lm.get_output_embeddings()
        if head.bias is not None:
            raise UnsupportedError("classifier_from_token needs an LM head with no bias.")
        # A tied head goes by two names, and a checkpoint may hold either.
        named = lm.named_parameters(remove_duplicate=False)
        names = [name for name, weight in named if weight is head.weight]
        names += [name.removeprefix(f"{lm.base_model_prefix}.") for name in names]
        stored = next((name for name in names if name in self._tensors), names[0])
        table = self._read(stored, *head.weight.shape)
        rows = torch.stack([table[index].float() for index in ids])
        if self._model.hf_config.get_text_config().method == _DIFFERENCE:
            rows = rows[1:] - rows[:1]
        return Dense(safetensors.torch.save({"linear.weight": rows}), "Identity")

    def _linear(
        self, name: str, inputs: int, outputs: int | None = None, activation: str = "Identity"
    ) -> Dense:
        weight = self._read(f"{name}.weight", outputs, inputs)
        tensors = {"linear.weight": weight}
        if f"{name}.bias" in self._tensors:
            tensors["linear.bias"] = self._read(f"{name}.bias", len(weight))
        return Dense(safetensors.torch.save(tensors), activation)

    def _read(self, name: str, first: int | None, *others: int) -> torch.Tensor:
        """Read a tensor of this shape. With `first` None, its first axis may have any length."""
        tensor = self._tensors.get(name)
        if tensor is None:
            raise CheckpointError(f"{self._model.model} lacks {name}, which its head needs.")
        if tensor.dtype != torch.float32:
            raise UnsupportedError(f"{name} is {tensor.dtype}, and a head cannot be quantised.")
        if not tensor.ndim or tensor.shape != (first or len(tensor), *others):
            raise CheckpointError(f"{name} is {list(tensor.shape)}, which config.json rules out.")
        return read_stored(tensor).contiguous()


def _are_alike(own: Dense, saved: tuple[Dense, ...]) -> bool:
    """Whether the Dense modules are just a copy of the checkpoint's projection."""
    if [layer.activation for layer in saved] != [own.activation]:
        return False
    first, second = (safetensors.torch.load(layer.weights) for layer in (own, *saved))
    return first.keys() == second.keys() and all(
        first[name].tolist() == second[name].tolist() for name in first
    )


def _label_ids(model: "ModelConfig") -> list[int]:
    from vllm.tokenizers import get_tokenizer

    tokens = label_tokens(model)
    if getattr(model.hf_config.get_text_config(), "method", None) not in (_DIFFERENCE, _EACH_TOKEN):
        raise ConfigError(
            f"classifier_from_token needs a method in hf_overrides: {_DIFFERENCE} or {_EACH_TOKEN}."
        )
    if not (tokens and isinstance(tokens, list) and all(isinstance(t, str) for t in tokens)):
        raise ConfigError(f"classifier_from_token={tokens!r} must be a list of tokens.")
    vocabulary = get_tokenizer(
        model.tokenizer,
        revision=model.tokenizer_revision,
        tokenizer_mode=model.tokenizer_mode,
        trust_remote_code=model.trust_remote_code,
        token=model.hf_token,
    ).get_vocab()
    size = model.get_vocab_size()
    if unknown := [token for token in tokens if vocabulary.get(token, size) >= size]:
        raise ConfigError(
            f"classifier_from_token has {unknown[0]!r}, which is no token of the model. Spell it "
            "as the tokenizer's vocabulary does."
        )
    return [vocabulary[token] for token in tokens]
