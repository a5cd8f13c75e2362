"""Find a checkpoint's files, tell whether they changed, and load them."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch
from transformers import PreTrainedConfig

from vllm_qaic.errors import CacheError, CheckpointError
from vllm_qaic.export.architectures import skeleton
from vllm_qaic.export.lazy import Lazy
from vllm_qaic.export.quantised import check_scheme, unpack
from vllm_qaic.store import Store, hash_file

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
# Any other type is read as float32.
_NARROW_TYPES = {
    "I8": torch.int8,
    "U8": torch.uint8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}


@dataclass(frozen=True)
class Checkpoint:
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
        return cls(folder, _weight_files(folder), config)

    def identity(self) -> dict[str, Any]:
        """Differs whenever the weights or the config may differ, and reads no weights."""
        files = {file.name: _stamp(file) for file in self.files}
        return {"config": describe_config(self.config), "files": files}

    def digests(self, store: Store) -> list[str]:
        """The same on every host. They take a read of all the weights, so `store` keeps them."""

        def write(folder: Path) -> None:
            (folder / "sha256").write_text("\n".join(map(hash_file, self.files)))

        key = {"files": [_stamp(file) for file in self.files]}
        try:
            entry = store.get_or_build("digests", key, write, label=str(self.folder))
        except CacheError:  # A cache that holds the program already may be read-only.
            return list(map(hash_file, self.files))
        return (entry.path / "sha256").read_text().split()

    def load(self, task: str = "generate") -> Any:
        """The unmodified transformers model, in float32. Its weights are `Lazy`."""
        tensors, empty = stored_tensors(self.folder), skeleton(self.config, task)
        if scheme := scheme_of(self.config):
            tensors = unpack(tensors, scheme)
        for name, tensor in tensors.items():
            if name.endswith(".weight") and tensor.dtype != torch.float32:
                raise CheckpointError(
                    f"{name} is {tensor.dtype}, and config.json does not say how."
                )
        try:
            model, report = type(empty).from_pretrained(
                None,
                config=empty.config,
                state_dict=tensors,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise CheckpointError(f"Cannot load {self.folder}: {error}") from error
        # transformers fills these with random numbers. An embedding does not use BERT's pooler.
        absent = sorted(name for name in report["missing_keys"] if not name.startswith("pooler."))
        misshapen = sorted(entry[0] for entry in report["mismatched_keys"])
        for problem, found in (("missing", absent), ("of the wrong shape", misshapen)):
            if found:
                raise CheckpointError(
                    f"The weights in {self.folder} do not match config.json: "
                    f"{len(found)} tensor(s) are {problem}, such as {found[0]}."
                )
        return model.eval()


def describe_config(config: PreTrainedConfig) -> dict[str, Any]:
    described = json.loads(config.to_json_string(use_diff=False))
    for incidental in ("_name_or_path", "transformers_version", "dtype"):
        described.pop(incidental, None)
    return described


def scheme_of(config: PreTrainedConfig) -> dict[str, Any] | None:
    """How the checkpoint is quantised. Raises unless it can be unpacked."""
    scheme = getattr(config, "quantization_config", None)
    if scheme:
        # vLLM renames this method in the config that it has read.
        scheme = scheme | {"quant_method": str(scheme.get("quant_method")).removeprefix("gpt_oss_")}
        check_scheme(scheme)
    return scheme


def stored_tensors(folder: Path) -> dict[str, torch.Tensor]:
    """This reads only each file's header, which shows whether it is missing or cut short."""
    tensors: dict[str, torch.Tensor] = {}
    for file in _weight_files(folder):
        try:
            with safetensors.safe_open(file, "pt") as opened:
                for name in opened.offset_keys():
                    part = opened.get_slice(name)
                    dtype = _NARROW_TYPES.get(part.get_dtype(), torch.float32)
                    tensors[name] = Lazy(
                        part.get_shape(), dtype, functools.partial(_read, file, name)
                    )
        except (OSError, safetensors.SafetensorError) as error:
            raise CheckpointError(f"{file} is damaged ({error}). Fetch it again.") from None
    return tensors


def _read(file: Path, name: str) -> torch.Tensor:
    with safetensors.safe_open(file, "pt") as opened:
        return opened.get_tensor(name)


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
