"""Check an adapter before it reaches the worker, while a refusal fails only one request."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from vllm_qaic import model_files
from vllm_qaic.errors import AdapterError, CacheError, CheckpointError
from vllm_qaic.features.lora import peft, snapshots
from vllm_qaic.graph.precision import LARGEST_FP16
from vllm_qaic.models.text_models import text_name
from vllm_qaic.sources import source_digest
from vllm_qaic.store import JSON, default_store, hash_json, is_intact

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest

logger = logging.getLogger(f"vllm.{__name__}")

MAX_ADAPTER_BYTES = 2**33
_FILES = (peft.CONFIG_FILE, peft.WEIGHTS_FILE)
# Words that tell one packaging or tuning of a base model from another.
_VARIANTS = re.compile(r"unsloth|bnb|\d+bit|instruct|chat|base|\b(hf|it)\b|awq|gptq|b?fp?\d+|meta")


@dataclass
class AdapterValidator:
    """Checks adapters against one engine's model, and keeps a copy of each in the cache."""

    model: str
    # The input and output width of each module that can be adapted.
    widths: Mapping[str, tuple[int, int]]
    rank: int
    # Whether the engine runs an encoder of images, which it cannot adapt.
    has_encoder: bool = False
    # By the adapter's id, name and path: the snapshot that its requests get. Only the frontend's
    # validator fills this, since each request passes there.
    _in_use: dict[tuple[int, str, str], Path] = field(default_factory=dict)

    def validate(self, name: str, path: str, base_model: str | None = None) -> str:
        """Check an adapter's present files, and return their snapshot. Raises an AdapterError.

        A `base_model` is the user's word that the adapter suits this model.
        """
        try:
            snapshot = self._snapshot(locate(path), name, skip_base_check=base_model is not None)
            default_store().hold(snapshot)
        except (AdapterError, CacheError, OSError, ValueError) as error:
            raise AdapterError(f"The adapter {name!r} in {path} is refused: {error}.") from None
        return str(snapshot)

    def resolve(self, lora: "LoRARequest", reload: bool = False) -> str:
        """The snapshot for a request. An id keeps the files that it began with until a `reload`."""
        key = (lora.lora_int_id, lora.lora_name, lora.lora_path)
        snapshot = self._in_use.get(key)
        if reload or not (snapshot and is_intact(snapshot, snapshot.name)):
            snapshot = Path(self.validate(lora.lora_name, lora.lora_path, lora.base_model_name))
            self._in_use[key] = snapshot
        return str(snapshot)

    def forget(self, lora_id: int) -> None:
        """Make the next request with this id read the adapter's files again."""
        for key in [key for key in list(self._in_use) if key[0] == lora_id]:
            del self._in_use[key]

    def _snapshot(self, folder: Path, name: str, skip_base_check: bool) -> Path:
        stamps = [(folder / file).stat() for file in _FILES if (folder / file).is_file()]
        if sum(stamp.st_size for stamp in stamps) > MAX_ADAPTER_BYTES:
            raise AdapterError(f"it is larger than {MAX_ADAPTER_BYTES} bytes, the limit")
        key: dict[str, JSON] = {
            "code": source_digest(),
            "folder": str(folder),
            "files": [[s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns] for s in stamps],
            "engine": [self.model, self.rank, self.has_encoder, hash_json(dict(self.widths))],
        }

        def build(staging: Path) -> None:
            config = peft.read_config(folder)
            if not skip_base_check:
                self._check_base(str(config.get("base_model_name_or_path") or ""))
            pairs: dict[str, peft.Pair] = {}
            for module, pair in peft.read_pairs(folder, config).items():
                # With no images, an encoder's part of the adapter changes no answer.
                if self.has_encoder or text_name(module):
                    own_name = self._own_name(module)
                    self._check_fit(own_name, pair)
                    if pairs.setdefault(own_name, pair) is not pair:
                        raise AdapterError(f"it adapts {own_name} twice")
            if not pairs:
                raise AdapterError("it adapts only an encoder, which this engine does not run")
            snapshots.write_snapshot(pairs, staging)

        return default_store().get_or_build("adapters", key, build, label=name).path

    def _own_name(self, module: str) -> str:
        """The module's name in this model. The adapter may be for its text model, or a wrapper."""
        if module in self.widths or not (plain := text_name(module)):
            return module
        return next((name for name in self.widths if text_name(name) == plain), module)

    def _check_base(self, base: str) -> None:
        """Refuse an adapter that names another base model. Only hub names can be compared."""
        hub_names = [n for n in (base, self.model) if re.fullmatch(r"\w[\w.-]*/[\w.-]+", n)]
        if len(hub_names) < 2 or Path(self.model).exists():
            return
        theirs, ours = (
            re.sub(r"[\W_]", "", _VARIANTS.sub("", name.partition("/")[2].lower()))
            for name in hub_names
        )
        if theirs not in ours and ours not in theirs:
            raise AdapterError(
                f"it is for another base model, {base}. If it does suit {self.model}, name that "
                f"in its {peft.CONFIG_FILE}, or as base_model_name in LoRARequest or --lora-modules"
            )
        if base.lower() != self.model.lower():
            logger.warning("An adapter for %s is applied to %s.", base, self.model)

    def _check_fit(self, module: str, pair: peft.Pair) -> None:
        if not text_name(module):
            raise AdapterError(
                f"it adapts {module}, and an image encoder cannot be adapted. For text alone, "
                "start the engine with language_model_only"
            )
        if module not in self.widths:
            kinds = ", ".join(sorted({name.rpartition(".")[2] for name in self.widths}))
            raise AdapterError(
                f"it adapts {module}, so it is for another base model or a module outside "
                f"lora_target_modules ({kinds})"
            )
        if (widths := (pair.a.shape[1], len(pair.b))) != self.widths[module]:
            raise AdapterError(
                f"it is for another base model: {module} is {widths}, not {self.widths[module]}"
            )
        if len(pair.a) > self.rank:
            raise AdapterError(f"{module} has rank {len(pair.a)}, above max_lora_rank={self.rank}")
        for matrix, scale in ((pair.a, 1), (pair.b, pair.scale)):
            if not np.abs(matrix.float().numpy()).max() * abs(scale) <= LARGEST_FP16:
                raise AdapterError(f"{module} holds NaN, or a number too large for fp16")


@dataclass
class BuiltInValidator:
    """Checks adapters' names against those that the vendor's tools compiled into a program."""

    ids: Mapping[str, int]

    def validate(self, name: str, path: str, base_model: str | None = None) -> str:
        """Return the adapter's LoRA index in the program, as text. Only its name is used."""
        if name not in self.ids:
            raise AdapterError(f"The program has no adapter {name!r}, only {', '.join(self.ids)}.")
        return str(self.ids[name])

    def resolve(self, lora: "LoRARequest", reload: bool = False) -> str:
        """The same for a request."""
        return self.validate(lora.lora_name, lora.lora_path)

    def forget(self, lora_id: int) -> None:
        """Do nothing, since a name always means the same adapter."""


def locate(path: str) -> Path:
    """The folder of an adapter, given as a path or as a name on the hub, which is downloaded."""
    # Path's own method would raise for a user who does not exist.
    folder = Path(os.path.expanduser(path))
    if folder.is_dir():
        return folder.absolute()
    if path.startswith(("/", ".", "~")):
        raise AdapterError("there is no such folder")
    try:
        config = model_files.download(path, peft.CONFIG_FILE)
        if config:
            model_files.download(path, peft.WEIGHTS_FILE, revision=config.parent.name)
            return config.parent
    except CheckpointError as error:
        raise AdapterError(f"it is no folder, and the hub did not give it ({error})") from None
    raise AdapterError(f"it is no folder, and the hub did not give its {peft.CONFIG_FILE}")
