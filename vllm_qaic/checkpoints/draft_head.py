"""A draft head's weights: its own, under our names, and those that it borrows from its target."""

import dataclasses
import functools
import re
from typing import TYPE_CHECKING

import numpy as np
import torch

from vllm_qaic.checkpoints import weight_files
from vllm_qaic.checkpoints.checkpoint import Checkpoint
from vllm_qaic.checkpoints.find import find_checkpoint
from vllm_qaic.checkpoints.lazy import Lazy, read
from vllm_qaic.checkpoints.random_checkpoint import RandomCheckpoint
from vllm_qaic.errors import CheckpointError
from vllm_qaic.models.architectures import meta_model
from vllm_qaic.models.draft_heads import BLOCK_METHODS, HEAD_FIELD, Head, add_head_modules, head_of
from vllm_qaic.models.head_config import AFTER_LAST_LAYER
from vllm_qaic.models.text_models import text_name
from vllm_qaic.store import JSON, Store

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from vllm.config import VllmConfig

_EMBEDDINGS = "model.embed_tokens.weight"
_LM_HEAD = "lm_head.weight"
# How a name begins in a checkpoint, after any prefix, and how it does here. The first match counts.
_EAGLE_NAMES = {
    r"(midlayer|layers\.0)\.hidden_norm\.": "draft.hidden_norm.",
    r"(midlayer|layers\.0)\.input_layernorm\.": "draft.embedding_norm.",
    r"midlayer\.": "model.layers.0.",
    r"(?=(fc|fc_norm|input_norm)\.)": "draft.",
    r"(?=lm_head\.)": "",
    r"": "model.",
}
_BLOCK_NAMES = {
    r"markov_head\.": "draft.",
    r"(?=(fc|hidden_norm)\.)": "draft.",
    r"(?=lm_head\.)": "",
    r"": "model.",
}
# The maps between the vocabularies, and what only sizes vLLM's adaptive verification.
_NO_WEIGHTS = ("d2t", "t2d", "confidence_head.")
_AFTER_LAST_NAMES = {
    r"enorm\.": "draft.embedding_norm.",
    r"hnorm\.": "draft.hidden_norm.",
    r"eh_proj\.": "draft.fc.",
    r"shared_head\.norm\.": "model.norm.",
    r"shared_head\.head\.": "lm_head.",
    r"(?=embed_tokens\.)": "model.",
    r"": "model.layers.0.",
}
_PREFIXED_NAMES = {
    r"pre_fc_norm_embedding\.": "draft.embedding_norm.",
    r"pre_fc_norm_hidden\.": "draft.hidden_norm.",
    r"(?=fc\.)": "draft.",
    r"": "model.",
}


@dataclasses.dataclass(frozen=True)
class HeadCheckpoint(Checkpoint):
    """A head's files, with its target's. An MTP head has only the target's."""

    target: Checkpoint

    @property
    def head(self) -> Head:
        """What its config says of it."""
        head = head_of(self.config)
        assert head is not None
        return head

    def identity(self, store: Store) -> dict[str, JSON]:
        """Its part of a cache key, which changes with the target too."""
        return super().identity(store) | {"target": self.target.identity(store)}

    def saved_layers(self) -> int:
        """None may be left over."""
        return 0

    def target_ids(self) -> np.ndarray | None:
        """The target's token id for each of the head's logits, or None if they are the same."""
        count = self.head.vocab_size or self.config.vocab_size
        is_saved = self.head.method not in ("eagle", "mtp") and self.files
        offsets = self._saved().get("d2t") if is_saved else None
        if offsets is None and not (is_saved and self.head.vocab_size):
            return np.arange(count) if self.head.vocab_size else None
        if offsets is not None and offsets.shape == (count,) and not offsets.is_floating_point():
            ids = np.arange(count) + read(offsets).numpy()
            if ids.min() >= 0 and ids.max() < self.config.vocab_size:
                return ids
        raise CheckpointError(f"The head's d2t must give a token of the target for {count} logits.")

    def load(self, task: str = "generate") -> "PreTrainedModel":
        """Load its layers as transformers does, and then add the head's own modules."""
        ids = self.target_ids()
        empty = meta_model(self.config)
        tensors = self._tensors(empty)
        if (
            self.head.vocab_size
            and (by_target := tensors.get("draft.markov_w1.weight")) is not None
        ):
            tensors["draft.markov_by_draft.weight"] = read(by_target)[torch.from_numpy(ids)]
        plain_config = type(self.config).from_dict(self.config.to_dict() | {HEAD_FIELD: None})
        plain = {name: like.shape for name, like in meta_model(plain_config).state_dict().items()}
        wanted = {name: like.shape for name, like in empty.state_dict().items()}
        own = {}
        for name, shape in wanted.items():
            if plain.get(name) != shape:
                own[name] = tensors.pop(name, None)
                if own[name] is None or own[name].shape != shape:
                    raise CheckpointError(
                        f"The {self.head.method} head in {self.folder} needs a tensor of the shape "
                        f"{list(shape)} for {name}. It may be for another method or target."
                    )
        extra = {name for name in tensors if name.startswith("draft.")}
        if unused := sorted(extra | tensors.keys() & plain.keys() - wanted.keys()):
            raise CheckpointError(f"The head in {self.folder} has {unused[0]}, which is not used.")
        replaced = {
            name: _zeros(shape) for name, shape in plain.items() if wanted.get(name) != shape
        }
        model = self._load(empty, tensors | replaced, task)
        add_head_modules(model)
        for name, tensor in own.items():
            module, _, kind = name.rpartition(".")
            setattr(model.get_submodule(module), kind, torch.nn.Parameter(tensor, False))
        return model.eval()

    def _saved(self) -> dict[str, torch.Tensor]:
        listed = weight_files.list_tensors(self.files)
        return {name.removeprefix("model."): tensor for name, tensor in listed.items()}

    def _tensors(self, empty: "PreTrainedModel") -> dict[str, torch.Tensor]:
        if isinstance(self.target, RandomCheckpoint):
            return RandomCheckpoint(self.folder, (), self.config).tensors()
        targets = {text_name(name): tensor for name, tensor in self.target.tensors().items()}
        if self.head.method == "mtp":
            tensors = self._mtp_tensors({str(name): tensor for name, tensor in targets.items()})
        else:
            saved = {n: t for n, t in self._saved().items() if not n.startswith(_NO_WEIGHTS)}
            is_block = self.head.method in BLOCK_METHODS
            tensors = _renamed(saved, _BLOCK_NAMES if is_block else _EAGLE_NAMES)
        if self.head.method == "eagle":
            tensors.setdefault("draft.fc.bias", _zeros(torch.Size([self.config.hidden_size])))
        # A tied head is saved once.
        borrowed = {_EMBEDDINGS: targets.get(_EMBEDDINGS)}
        borrowed[_LM_HEAD] = targets.get(_LM_HEAD, borrowed[_EMBEDDINGS])
        return {name: t.detach() for name, t in borrowed.items() if t is not None} | tensors

    def _mtp_tensors(self, targets: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        prefix = r"(model\.)?mtp\."
        names = _PREFIXED_NAMES
        if self.config.model_type in AFTER_LAST_LAYER:
            count = self.target.saved_layers() or self.target.config.num_hidden_layers
            prefix = rf"model\.layers\.{count}\."
            names = _AFTER_LAST_NAMES
        own = {re.sub(f"^{prefix}", "", n): t for n, t in targets.items() if re.match(prefix, n)}
        if not own:
            raise CheckpointError(f"{self.folder} has no MTP head. Use another method.")
        return _renamed(own, names)


def find_head_checkpoint(vllm_config: "VllmConfig", with_weights: bool = True) -> HeadCheckpoint:
    """Locate or download the weights of the engine's head."""
    target = find_checkpoint(vllm_config, vllm_config.model_config, with_weights)
    settings = vllm_config.speculative_config
    config = settings.qaic_head
    own = target
    if settings.method != "mtp" and not isinstance(target, RandomCheckpoint):
        own = Checkpoint.find(
            settings.model,
            config,
            revision=settings.revision,
            download_dir=vllm_config.load_config.download_dir,
            token=vllm_config.model_config.hf_token,
        )
    return HeadCheckpoint(own.folder, own.files, config, target)


def _renamed(tensors: dict[str, torch.Tensor], starts: dict[str, str]) -> dict[str, torch.Tensor]:
    def rename(name: str) -> str:
        start = next(start for start in starts if re.match(start, name))
        return re.sub(f"^{start}", starts[start], name, count=1)

    return {rename(name): tensor for name, tensor in tensors.items()}


def _zeros(shape: torch.Size) -> Lazy:
    return Lazy(shape, torch.float32, functools.partial(torch.zeros, shape))
