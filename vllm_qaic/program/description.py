"""program.json, which lets a program's folder be moved and served with no checkpoint."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_qaic.backends.protocol import (
    AdapterSpec,
    Backend,
    EncoderSpec,
    ProgramSpec,
    SamplerSpec,
    Shape,
    Spec,
)
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.export.architectures import ModelSize
from vllm_qaic.graph import names

DESCRIPTION_FILE = "program.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Description:
    backend: str
    spec: Spec
    # As much of the ModelSize as is known.
    size: dict[str, int]
    # None for a program from the vendor's tools, which does not say.
    chips: int | None
    # The vendor keeps a sliding window as a ring, where a position has no fixed place.
    has_rings: bool = False

    def save(self, folder: Path) -> None:
        fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        fields["spec"]["shapes"] = [shape._asdict() for shape in self.spec.shapes]
        fields["files"] = {
            file.relative_to(folder).as_posix(): file.stat().st_size
            for file in sorted(folder.rglob("*"))
            if file.is_file()
        }
        (folder / DESCRIPTION_FILE).write_text(json.dumps(fields, indent=1), encoding="utf-8")

    def require_fit(self, folder: Path, backend: Backend, size: ModelSize) -> None:
        if self.chips not in (None, backend.chips):
            raise ConfigError(
                f"The program in {folder} is for {self.chips} chip(s), and the engine has "
                f"{backend.chips}. Set num_devices={self.chips}, or a device_group of that size."
            )
        for name, value in self.size.items():
            if getattr(size, name, value) != value:
                raise ConfigError(
                    f"The program in {folder} is for another model: it has {name}={value}, and "
                    f"config.json gives {getattr(size, name)}."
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
    return _inspect_foreign(folder, backend)


def _require_backend(folder: Path, wanted: str, backend: Backend) -> None:
    if wanted != backend.name:
        raise ConfigError(
            f"The program in {folder} is for the {wanted} back end, and the engine has "
            f"{backend.name}. Set VLLM_QAIC_BACKEND={wanted}, or compile it again."
        )


def read_description(folder: Path) -> Description:
    file = folder / DESCRIPTION_FILE
    try:
        fields = json.loads(file.read_bytes())
        if fields["format_version"] > FORMAT_VERSION:
            raise ConfigError(f"{file} is from a newer vllm-qaic. Upgrade, or compile again.")
        spec = _read_spec(fields["spec"])
        description = Description(fields["backend"], spec, dict(fields["size"]), fields["chips"])
        sizes = dict(fields["files"])
    except ConfigError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"qpc_path: {file} is damaged ({error!r}). Copy it again.") from None
    for name, size in sizes.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise ConfigError(f"qpc_path: {folder / name} is missing or cut short. Copy it again.")
    return description


def _read_spec(fields: dict[str, Any]) -> Spec:
    fields["shapes"] = tuple(Shape(**shape) for shape in fields["shapes"])
    if "task" in fields:
        return EncoderSpec(**fields)
    if fields["sampler"]:
        fields["sampler"] = SamplerSpec(*fields["sampler"])
    if fields["adapters"]:
        places, rank, kinds = fields["adapters"]
        fields["adapters"] = AdapterSpec(places, rank, tuple(kinds))
    fields["token_inputs"] = tuple(map(tuple, fields["token_inputs"]))
    return ProgramSpec(**fields)


def _inspect_foreign(folder: Path, card: Any) -> Description:
    from vllm_qaic.backends.card.compiler_inputs import spec_from_inputs
    from vllm_qaic.backends.card.layout import open_program

    _, layout = open_program(card.sdk, folder)
    if layout.hides_state:
        size = {"vocab_size": layout.vocab_size, "state_per_slot": 0}
        return Description("card", spec_from_inputs(folder, layout), size, chips=None)
    if not layout.retained:
        return Description("card", layout.spec(), {}, chips=None)
    if other := [name for name in layout.retained if not names.is_cache(name)]:
        raise UnsupportedError(
            f"The program in {folder} retains {other[0]}, and nothing says that it is reset for "
            "a new request. Compile it with `vllm-qaic compile`."
        )
    layers = sum(map(names.is_cache, layout.retained)) // 2
    size = {"vocab_size": layout.vocab_size, "layers": layers}
    lengths = {tensor.shape[2] for name, tensor in layout.retained.items() if names.is_cache(name)}
    return Description("card", layout.spec(), size, chips=None, has_rings=len(lengths) > 1)
