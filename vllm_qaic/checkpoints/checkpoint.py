"""A checkpoint: tell whether it has changed, and load it with every tensor accounted for."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedConfig

from vllm_qaic.checkpoints import bnb, weight_files
from vllm_qaic.checkpoints.lazy import read
from vllm_qaic.checkpoints.quantised import unpack
from vllm_qaic.checkpoints.unused_tensors import unexplained
from vllm_qaic.errors import CheckpointError
from vllm_qaic.model_files import read_json
from vllm_qaic.models.architectures import meta_model, serves_text_only
from vllm_qaic.models.quant_config import scheme_of
from vllm_qaic.models.text_models import text_name
from vllm_qaic.store import JSON, Store

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class Checkpoint:
    """A model's weight files, with its config after any `hf_overrides`."""

    folder: Path
    files: tuple[Path, ...]
    config: PreTrainedConfig

    @classmethod
    def find(
        cls,
        model: str,
        config: PreTrainedConfig,
        *,
        revision: str | None = None,
        download_dir: str | None = None,
        token: str | bool | None = None,
        load_format: str = "auto",
    ) -> "Checkpoint":
        """Locate the weights of a local folder, or download those of a model on the hub."""
        folder = Path(model)
        named = getattr(config, "transformers_weights", None)
        if not folder.is_dir():
            folder = weight_files.fetch(model, named, revision, download_dir, token, load_format)
        return cls(folder, weight_files.find(folder, named, load_format), config)

    def identity(self, store: Store) -> dict[str, JSON]:
        """The checkpoint's part of a cache key: its config and its weights, wherever they lie."""
        files = dict(zip(self._names(), self.digests(store), strict=True))
        return {"config": describe_config(self.config), "files": files}

    def digests(self, store: Store) -> list[str]:
        """The hashes of the files' contents, which are the same on every host."""
        return store.file_digests(self.files, label=str(self.folder))

    def saved_layers(self) -> int:
        """The number of layers in the checkpoint's own config.json, or 0 if it does not say."""
        saved = read_json(str(self.folder), "config.json") or {}
        text = self.config.get_text_config()
        field = text.attribute_map.get("num_hidden_layers", "num_hidden_layers")
        return (saved.get("text_config") or saved).get(field) or 0

    def load(self, task: str = "generate") -> "PreTrainedModel":
        """Load the unmodified transformers model in float32, with `Lazy` weights."""
        empty = meta_model(self.config, task)
        return self._load(empty, self._tensors(empty), task)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Its `Lazy` tensors by name, with the quantised ones unpacked."""
        return self._tensors(meta_model(self.config))

    def _load(
        self, empty: "PreTrainedModel", tensors: dict[str, torch.Tensor], task: str
    ) -> "PreTrainedModel":
        try:
            model, report = type(empty).from_pretrained(
                None,
                config=empty.config,
                state_dict=dict(tensors),
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise CheckpointError(f"Cannot load {self.folder}: {error}") from error
        # transformers fills these with random numbers. An embedding does not use BERT's pooler.
        absent = sorted(name for name in report["missing_keys"] if not name.startswith("pooler."))
        unused = report["unexpected_keys"]
        problems = {
            "missing": absent,
            "of the wrong shape": sorted(entry[0] for entry in report["mismatched_keys"]),
            "not used": unexplained(unused, tensors, empty.config, task, self.saved_layers()),
        }
        for problem, found in problems.items():
            if found:
                raise CheckpointError(
                    f"The weights in {self.folder} do not match config.json: "
                    f"{len(found)} tensor(s) are {problem}, such as {found[0]}."
                )
        return model.eval()

    def _names(self) -> list[str]:
        return [str(file).removeprefix(f"{self.folder}/") for file in self.files]

    def _tensors(self, empty: "PreTrainedModel") -> dict[str, torch.Tensor]:
        tensors = weight_files.list_tensors(self.files)
        text_only = serves_text_only(self.config)
        if text_only:
            tensors = {name: tensor for name, tensor in tensors.items() if text_name(name)}
        if scheme := scheme_of(self.config):
            tensors = unpack(tensors, scheme)
            if scheme["quant_method"] == "bitsandbytes":
                bnb.transpose_conv1d(tensors, empty)
        for name, tensor in tensors.items():
            if name.endswith(".weight") and tensor.dtype != torch.float32:
                raise CheckpointError(
                    f"{name} is {tensor.dtype}, and config.json does not say how."
                )
        # transformers adds or removes the model's prefix as it needs to.
        spellings: dict[str, str] = {}
        for name, tensor in tensors.items():
            plain = (text_name(name) or name).removeprefix(f"{empty.base_model_prefix}.")
            other = spellings.setdefault(plain, name)
            if other != name and not torch.equal(read(tensor), read(tensors[other])):
                raise CheckpointError(f"{other} and {name} are one weight, with other values.")
        return {str(text_name(n)): t for n, t in tensors.items()} if text_only else tensors


def describe_config(config: PreTrainedConfig) -> dict[str, JSON]:
    """A config as JSON, without the fields that have no bearing on the graph."""
    described = json.loads(config.to_json_string(use_diff=False))
    for incidental in ("_name_or_path", "transformers_version", "dtype"):
        described.pop(incidental, None)
    return described
