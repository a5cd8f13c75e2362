"""program.json, which lets a program's folder be moved and served with no checkpoint."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from transformers import PreTrainedConfig

from vllm_qaic.backends.protocol import (
    Backend,
    ChunkedSpec,
    EncoderSpec,
    ProgramSpec,
    Shape,
    Spec,
)
from vllm_qaic.errors import ConfigError
from vllm_qaic.graph import names
from vllm_qaic.models.record import ModelRecord
from vllm_qaic.models.size import measure
from vllm_qaic.store import default_store, file_stamp, hash_files, hash_json
from vllm_qaic.version import __version__

DESCRIPTION_FILE = "program.json"
# The subfolders in which `vllm-qaic compile` puts an engine's other programs.
DRAFT = "draft"
ENCODER = "encoder"
# Version 2 added the fields of the spec from `experts` on. A file that lacks one has its default.
# Version 3 added `version` and `model`.
FORMAT_VERSION = 3
# Version 1 measured the other sizes in ways that gave other numbers for the same model.
_SIZES_OF_VERSION_1 = ("layers", "hidden_size", "heads", "vocab_size")
# The file's names for the fields of a Shape, in order.
_SHAPE_KEYS = ("batch_size", "seq_len", "keep", "context", "sampled", "chunk_rows")


@dataclass(frozen=True)
class Description:
    """What an engine must know of a compiled program, as program.json records it."""

    backend: str
    spec: Spec
    # As much of the ModelSize as is known.
    size: dict[str, int]
    # None for a program from the vendor's tools, which does not say.
    chips: int | None
    # The vendor keeps a sliding window as a ring, where a position has no fixed index.
    has_rings: bool = False
    # The SHA-256 of each of the checkpoint's files, if known.
    weights: tuple[str, ...] = ()
    # None for a program from the vendor's tools, or from before version 3.
    model: ModelRecord | None = None

    def save(self, folder: Path) -> None:
        """Write program.json, with the size and hash of each file that is in `folder`."""
        fields = {
            "format_version": FORMAT_VERSION,
            "version": __version__,
            **dataclasses.asdict(self),
        }
        fields["spec"]["shapes"] = [
            dict(zip(_SHAPE_KEYS, shape, strict=True)) for shape in self.spec.shapes
        ]
        files = sorted(filter(Path.is_file, folder.rglob("*")))
        named = [file.relative_to(folder).as_posix() for file in files]
        fields["files"] = {name: (folder / name).stat().st_size for name in named}
        fields["sha256"] = dict(zip(named, hash_files(files), strict=True))
        fields["checksum"] = hash_json(fields)
        (folder / DESCRIPTION_FILE).write_text(json.dumps(fields, indent=1), encoding="utf-8")

    def require_fit(self, folder: Path, backend: Backend, config: PreTrainedConfig) -> None:
        """Raise a ConfigError if the program is for another model or another number of chips."""
        if self.chips not in (None, backend.chips):
            raise ConfigError(
                f"The program in {folder} is for {self.chips} chip(s), and the engine has "
                f"{backend.chips}. Set num_devices={self.chips}, or a device_group of that size."
            )
        task = self.spec.task
        size = measure(config, task).numbers()
        # This counts an image encoder, which is a program of its own.
        del size["other_weights"]
        differences: list[tuple[str, object, object]] = [
            (name, ours, size[name])
            for name, ours in self.size.items()
            if size.get(name, ours) != ours
        ]
        if self.model:
            differences += self.model.differences(ModelRecord.of(config, task))
        if differences:
            name, ours, theirs = differences[0]
            others = ", ".join(name for name, *_ in differences[1:4])
            raise ConfigError(
                f"The program in {folder} is for another model: it has {name}={ours!r}, and "
                f"config.json with any hf_overrides gives {theirs!r}."
                f"{f' These differ too: {others}.' if others else ''} "
                "Give the model and the hf_overrides that it was compiled with, or compile again."
            )


def describe(folder: Path, backend: Backend) -> Description:
    """Read the program that qpc_path names. Raises a ConfigError unless `backend` can run it."""
    if (folder / DESCRIPTION_FILE).is_file():
        description = read_description(folder)
        _require_backend(folder, description.backend, backend)
        return description
    if not (folder / names.PROGRAM_BINARY).is_file():
        raise ConfigError(
            f"qpc_path is {folder}, which holds neither {DESCRIPTION_FILE} nor "
            f"{names.PROGRAM_BINARY}. `vllm-qaic compile` makes such a folder."
        )
    _require_backend(folder, "card", backend)
    # Imported here, as it needs the card's modules and they need an SDK to do anything.
    from vllm_qaic.program.legacy import describe_vendor_program

    return describe_vendor_program(folder, backend)


def program_within(folder: Path | None, name: str) -> Path | None:
    """The draft's or the encoder's program within that of a decoder, if it has one."""
    return folder / name if folder and (folder / name).is_dir() else None


def fingerprint(folder: Path) -> object:
    """A value that changes with the program in `folder`. Raises a ConfigError if it is damaged."""
    file = folder / DESCRIPTION_FILE
    listed = [names.PROGRAM_BINARY]
    if file.is_file():
        read_description(folder)
        fields = json.loads(file.read_bytes())
        if "checksum" in fields:
            return fields["checksum"]
        listed = list(fields["files"])
    # With no hashes to go by, any write counts as a change.
    return [file_stamp(folder / name) for name in listed if (folder / name).is_file()]


def _require_backend(folder: Path, wanted: str, backend: Backend) -> None:
    if wanted != backend.name:
        raise ConfigError(
            f"The program in {folder} is for the {wanted} back end, and the engine has "
            f"{backend.name}. Set VLLM_QAIC_BACKEND={wanted}, or compile it again."
        )


def read_description(folder: Path) -> Description:
    """Read program.json. Raises a ConfigError if it, or any file that it lists, is damaged."""
    file = folder / DESCRIPTION_FILE
    try:
        fields = json.loads(file.read_bytes())
        if fields["format_version"] > FORMAT_VERSION:
            raise ConfigError(f"{file} is from a newer vllm-qaic. Upgrade, or compile again.")
        # The first programs had neither a checksum nor the files' hashes.
        if {"checksum", "sha256"} & {*fields} and fields.pop("checksum") != hash_json(fields):
            raise ValueError("its checksum is wrong")
        description = _read_fields(fields)
        sizes = msgspec.convert(fields["files"], dict[str, int])
        hashes = msgspec.convert(fields.get("sha256", {}), dict[str, str])
        damaged = _damaged_files(folder, sizes, hashes)
    except ConfigError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ConfigError(f"qpc_path: {file} is damaged ({error!r}). Copy it again.") from None
    if damaged:
        raise ConfigError(
            f"qpc_path: {folder / damaged[0]} is missing, cut short or changed. Copy it again."
        )
    return description


def _damaged_files(folder: Path, sizes: dict[str, int], hashes: dict[str, str]) -> list[str]:
    if wrong := [
        name
        for name, size in sizes.items()
        if not (folder / name).is_file() or (folder / name).stat().st_size != size
    ]:
        return wrong
    found = default_store().file_digests([folder / name for name in hashes], label=str(folder))
    return [name for name, digest in zip(hashes, found, strict=True) if digest != hashes[name]]


def _read_fields(fields: dict[str, Any]) -> Description:
    """Convert the parsed JSON. msgspec raises a ValueError for a value of the wrong type."""
    given = fields["spec"] | {"shapes": list(map(_read_shape, fields["spec"]["shapes"]))}
    kind: type[Spec] = EncoderSpec if "task" in given else ProgramSpec
    if "vocab_size" in given:
        kind = ChunkedSpec
    spec: Any = msgspec.convert(msgspec.to_builtins(given), kind)
    if not spec.shapes or not all(_fits(shape, spec) for shape in spec.shapes):
        raise ValueError("it needs shapes, each within its slots and context")
    size = msgspec.convert(fields["size"], dict[str, int])
    if fields["format_version"] == 1:
        size = {name: size[name] for name in _SIZES_OF_VERSION_1}
    return Description(
        msgspec.convert(fields["backend"], str),
        spec,
        size,
        msgspec.convert(fields["chips"], int),
        weights=msgspec.convert(fields.get("weights", ()), tuple[str, ...]),
        model=msgspec.convert(fields.get("model"), ModelRecord | None),
    )


def _read_shape(saved: dict[str, Any]) -> Shape:
    field_names = dict(zip(_SHAPE_KEYS, Shape._fields, strict=True))
    return Shape(**{field_names[key]: value for key, value in saved.items()})


def _fits(shape: Shape, spec: Spec) -> bool:
    rows_fit = 1 <= shape.sequences <= spec.slots and shape.chunk_rows >= 1
    return (
        rows_fit
        and 1 <= shape.num_logits <= shape.seq_len
        and 0 <= shape.context <= spec.ctx_len > 0
    )
