"""Find a checkpoint's files, tell whether they changed, and load them."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from vllm_qaic.errors import CheckpointError

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_HALF_TYPES = {"F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    files: tuple[Path, ...]
    config: PreTrainedConfig
    trust_remote_code: bool = False

    @classmethod
    def find(
        cls,
        model: str,
        config: PreTrainedConfig,
        *,
        revision: str | None = None,
        download_dir: str | None = None,
        token: str | bool | None = None,
        trust_remote_code: bool = False,
    ) -> "Checkpoint":
        """Take a folder as it is, and fetch a hub name."""
        folder = Path(model)
        if not folder.is_dir():
            patterns = ["config.json", _INDEX_FILE, "model*.safetensors"]
            try:
                folder = Path(
                    huggingface_hub.snapshot_download(
                        model,
                        revision=revision,
                        cache_dir=download_dir,
                        token=token,
                        allow_patterns=patterns,
                    )
                )
            except (OSError, ValueError) as error:
                raise CheckpointError(f"Cannot fetch the weights of {model}: {error}") from None
        return cls(folder, _weight_files(folder), config, trust_remote_code)

    def identity(self) -> dict[str, Any]:
        """Differs whenever the weights or the config may differ, and reads no weights."""
        config = json.loads(self.config.to_json_string(use_diff=False))
        for incidental in ("_name_or_path", "transformers_version", "dtype"):
            config.pop(incidental, None)
        return {"config": config, "files": {file.name: _stamp(file) for file in self.files}}

    def load(self) -> torch.nn.Module:
        """The unmodified transformers model, with the weights exactly as they are stored."""
        dtype = stored_dtype(self.folder)
        try:
            model, report = AutoModelForCausalLM.from_pretrained(
                self.folder,
                config=copy.deepcopy(self.config),
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=self.trust_remote_code,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise CheckpointError(f"Cannot load {self.folder}: {error}") from error
        # transformers fills these with random numbers, which would be served as answers.
        absent = sorted(report["missing_keys"])
        misshapen = sorted(entry[0] for entry in report["mismatched_keys"])
        for problem, tensors in (("missing", absent), ("of the wrong shape", misshapen)):
            if tensors:
                raise CheckpointError(
                    f"The weights in {self.folder} do not match config.json: "
                    f"{len(tensors)} tensor(s) are {problem}, such as {tensors[0]}."
                )
        return model.eval()


def stored_dtype(folder: Path) -> torch.dtype:
    """A type that holds the weights exactly; config.json may name a narrower one.

    This reads every file's header, so it also finds files that are missing or cut short.
    """
    stored: set[str] = set()
    for file in _weight_files(folder):
        try:
            with safetensors.safe_open(file, "pt") as tensors:
                # Old checkpoints hold float32 RoPE frequencies, which are never loaded.
                loaded = filter(lambda name: not name.endswith("inv_freq"), tensors.keys())
                stored.update(tensors.get_slice(name).get_dtype() for name in loaded)
        except (OSError, safetensors.SafetensorError) as error:
            raise CheckpointError(f"{file} is damaged ({error}). Fetch it again.") from None
    return _HALF_TYPES.get(stored.pop(), torch.float32) if len(stored) == 1 else torch.float32


def _weight_files(folder: Path) -> tuple[Path, ...]:
    index = folder / _INDEX_FILE
    if (folder / _SINGLE_FILE).is_file():
        return (folder / _SINGLE_FILE,)
    if not index.is_file():
        raise CheckpointError(
            f"{folder} has neither {_SINGLE_FILE} nor {_INDEX_FILE}. Weights are read from "
            "safetensors only; convert a .bin checkpoint with save_pretrained."
        )
    try:
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{index} is damaged: {error!r}.") from None
    for shard in shards:
        if not (folder / shard).is_file():
            raise CheckpointError(f"{folder / shard} is missing, though {_INDEX_FILE} lists it.")
    return tuple(folder / shard for shard in shards)


def _stamp(file: Path) -> list[str | int]:
    target = file.resolve()
    status = target.stat()
    if target.parent.name == "blobs":
        # The hub's cache names a file by the hash of its content.
        return [target.name, status.st_size]
    # No program can set ctime, so a copy that keeps mtime is noticed too.
    return [str(target), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
