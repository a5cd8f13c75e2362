"""program.json, which lets a program's folder be moved and served with no checkpoint."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from vllm_qaic.backends.protocol import Backend
from vllm_qaic.errors import ConfigError
from vllm_qaic.graph import names
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import ChunkedSpec, EncoderSpec, ProgramSpec, Spec
from vllm_qaic.models.info import ModelInfo
from vllm_qaic.models.record import ModelRecord
from vllm_qaic.planner.settings import CompiledFor, Precompiled
from vllm_qaic.program.known_passes import pass_from_json
from vllm_qaic.program.migration import migrate
from vllm_qaic.program.shipped.refusals import require_backend, require_target
from vllm_qaic.program.vendor import describe_vendor_program
from vllm_qaic.store import default_store, file_stamp, hash_files, hash_json
from vllm_qaic.version import __version__

DESCRIPTION_FILE = "program.json"
# `migration.py` says how the earlier versions differ.
FORMAT_VERSION = 4
_KINDS = {kind.__name__: kind for kind in (ProgramSpec, ChunkedSpec, EncoderSpec)}


def write_description(
    folder: Path, backend: Backend, spec: Spec, model: ModelInfo, weights: Sequence[str] = ()
) -> None:
    """Write program.json, with the size and hash of each file that is in `folder`."""
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    named = [file.relative_to(folder).as_posix() for file in files]
    fields: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "version": __version__,
        "backend": backend.name,
        "spec": spec.to_json(),
        "size": model.size.numbers(),
        "chips": backend.chips,
        "weights": list(weights),
        "model": model.record and dataclasses.asdict(model.record),
        "files": {name: (folder / name).stat().st_size for name in named},
        "sha256": dict(zip(named, hash_files(files), strict=True)),
    }
    if (device := backend.info()).hardware:
        cores = backend.identity()["cores"]
        fields["target"] = {"hardware": device.hardware, "cores": cores, "sdk": device.sdk}
    fields["checksum"] = hash_json(fields)
    (folder / DESCRIPTION_FILE).write_text(json.dumps(fields, indent=1), encoding="utf-8")


def describe(folder: Path, backend: Backend) -> Precompiled:
    """Read the program that qpc_path names. Raises a ConfigError unless `backend` can run it."""
    if (folder / DESCRIPTION_FILE).is_file():
        description = read_description(folder)
        require_backend(folder, description.backend, backend.name)
        require_target(description, backend.info())
        return description
    if not (folder / names.PROGRAM_BINARY).is_file():
        raise ConfigError(
            f"qpc_path is {folder}, which holds neither {DESCRIPTION_FILE} nor "
            f"{names.PROGRAM_BINARY}. `vllm-qaic compile` makes such a folder."
        )
    require_backend(folder, "card", backend.name)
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


def read_description(folder: Path) -> Precompiled:
    """Read program.json. Raises a ConfigError if it, or any file that it lists, is damaged."""
    file = folder / DESCRIPTION_FILE
    try:
        fields = json.loads(file.read_bytes())
        if fields["format_version"] > FORMAT_VERSION:
            raise ConfigError(f"{file} is from a newer vllm-qaic. Upgrade, or compile again.")
        # The first programs had neither a checksum nor the files' hashes.
        if {"checksum", "sha256"} & {*fields} and fields.pop("checksum") != hash_json(fields):
            raise ValueError("its checksum is wrong")
        description = _read_fields(folder, migrate(fields))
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


def _read_fields(folder: Path, fields: dict[str, Any]) -> Precompiled:
    """Convert the parsed JSON. msgspec raises a ValueError for a value of the wrong type."""
    given = fields["spec"]
    shapes = [tuple(Shape(**shape)) for shape in given["shapes"]]
    spec: Any = msgspec.convert(given | {"shapes": shapes, "passes": []}, _KINDS[given["kind"]])
    if not spec.shapes or not all(_fits(shape, spec) for shape in spec.shapes):
        raise ValueError("it needs shapes, each within its slots and context")
    return Precompiled(
        folder,
        msgspec.convert(fields["backend"], str),
        spec.with_passes(*map(pass_from_json, given["passes"])),
        msgspec.convert(fields["size"], dict[str, int]),
        msgspec.convert(fields["chips"], int),
        weights=msgspec.convert(fields.get("weights", ()), tuple[str, ...]),
        model=msgspec.convert(fields.get("model"), ModelRecord | None),
        target=msgspec.convert(fields.get("target"), CompiledFor | None),
    )


def _fits(shape: Shape, spec: Spec) -> bool:
    return (
        1 <= shape.sequences <= min(spec.slots, shape.batch_size)
        and 1 <= shape.num_logits <= shape.seq_len
        and 0 <= shape.context <= spec.ctx_len > 0
    )
