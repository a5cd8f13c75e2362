"""Find a checkpoint's weight files, in a folder or on the hub, and list their tensors."""

import contextlib
import functools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import safetensors
import torch

from vllm_qaic import model_files
from vllm_qaic.checkpoints import pickled
from vllm_qaic.checkpoints.lazy import Lazy
from vllm_qaic.errors import CheckpointError

GGUF_SUFFIX = ".gguf"
_SINGLE_FILE = "model.safetensors"
_PICKLED_FILE = "pytorch_model.bin"
_PICKLED_INDEX = "pytorch_model.bin.index.json"
_INDEX = ".safetensors.index.json"
_PARALLEL_DOWNLOADS = 8
# A LoRA adapter, and Mistral's second copy of the weights in a layout of its own.
_OTHER_FILES = ("adapter_model", "consolidated")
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


def fetch(
    model: str,
    named: str | None,
    revision: str | None,
    cache: str | None,
    token: str | bool | None,
    load_format: str = "auto",
) -> Path:
    """Download just the files that `find` will choose, given the same `named` and `load_format`.

    Files are asked for by name: where a listing fails, `snapshot_download` gives a part in silence.
    """
    config = model_files.download(model, "config.json", revision, token, cache)
    if config is None:
        raise CheckpointError(f"{model} has no config.json on the hub, or in the hub's cache.")
    folder = config.parent

    def download(name: str) -> Path | None:
        # The folder's name is the commit, which all the files must share.
        return model_files.download(model, name, folder.name, token, cache)

    def download_all(names: Iterable[str]) -> None:
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            list(pool.map(download, names))

    if named:
        download(named)
    elif load_format != "pt" and not (download(_SINGLE_FILE) or download(f"model{_INDEX}")):
        listed = list(filter(_is_own, model_files.list_on_hub(model, revision, token)))
        indexes = [name for name in listed if name.endswith(_INDEX)]
        download_all(indexes or [name for name in listed if name.endswith(".safetensors")])
    if _takes_pickles(folder, named, load_format) and not download(_PICKLED_FILE):
        download(_PICKLED_INDEX)
    if index := _index(folder, named, load_format):
        download_all(sorted(set(_weight_map(index).values())))
    return folder


def find(folder: Path, named: str | None = None, load_format: str = "auto") -> tuple[Path, ...]:
    """List a folder's weight files. `named` is the file or index that config.json names, if any.

    A `load_format` of "safetensors" or "pt" allows only that kind of file.
    """
    if index := _index(folder, named, load_format):
        files = [folder / shard for shard in sorted(set(_weight_map(index).values()))]
    elif _takes_pickles(folder, named, load_format):
        files = _own_files(folder, _PICKLED_FILE)
    elif named or (folder / _SINGLE_FILE).is_file():
        files = [folder / (named or _SINGLE_FILE)]
    else:
        files = _own_files(folder, "*.safetensors")
    if not files:
        usual = {"safetensors": _SINGLE_FILE, "pt": _PICKLED_FILE}
        raise CheckpointError(
            f"{folder} has no {usual.get(load_format) or ' or '.join(usual.values())}, and no "
            f"other weights in transformers' layout that load_format={load_format!r} reads. "
            "Convert others with save_pretrained. For GGUF, give the file itself as the model."
        )
    for file in files:
        if load_format == ("safetensors" if file.suffix == pickled.SUFFIX else "pt"):
            raise CheckpointError(f"load_format={load_format!r} rules out {file}. Leave it unset.")
        if not file.is_file():
            lister = index.name if index else "config.json"
            raise CheckpointError(f"{file} is missing, though {lister} lists it.")
    return tuple(files)


def list_tensors(files: Iterable[Path]) -> dict[str, torch.Tensor]:
    """The files' tensors as `Lazy` ones, by name.

    Only each file's header is read, which shows whether the file is cut short. The exception is a
    pickle that cannot be memory-mapped.
    """
    tensors: dict[str, torch.Tensor] = {}
    homes: dict[str, Path] = {}
    for file in files:
        for name, tensor in _tensors_of(file).items():
            if name in tensors and not torch.equal(tensor, tensors[name]):
                raise CheckpointError(
                    f"{homes[name]} and {file.name} both hold {name}, with other values. Keep "
                    "one set of weights in the folder."
                )
            tensors[name] = tensor
            homes[name] = file
    return tensors


def mostly_float32(files: Iterable[Path]) -> bool:
    """Whether most of the files' elements are float32, by their headers."""
    balance = 0
    # A GGUF file is slow to open, and hardly ever float32.
    for file in (file for file in files if file.suffix != GGUF_SUFFIX):
        balance += sum(count if is_wide else -count for count, is_wide in _sizes(file))
    return balance > 0


def _sizes(file: Path) -> Iterator[tuple[int, bool]]:
    """Each tensor's number of elements, and whether they are floats of 32 bits or more."""
    if file.suffix == pickled.SUFFIX:
        for tensor in pickled.load_pickled(file).values():
            yield tensor.numel(), tensor.dtype in (torch.float32, torch.float64)
        return
    with _opened(file) as opened:
        for part in map(opened.get_slice, opened.offset_keys()):
            yield math.prod(part.get_shape()), part.get_dtype() in ("F32", "F64")


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[safetensors.safe_open]:
    try:
        with safetensors.safe_open(file, "pt") as opened:
            yield opened
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"{file} is damaged ({error}). Fetch it again.") from None


def _tensors_of(file: Path) -> dict[str, torch.Tensor]:
    if file.suffix == pickled.SUFFIX:
        narrow = _NARROW_TYPES.values()
        return {
            name: Lazy(
                data.shape, data.dtype if data.dtype in narrow else torch.float32, data.contiguous
            )
            for name, data in pickled.load_pickled(file).items()
        }
    with _opened(file) as opened:
        parts = {name: opened.get_slice(name) for name in opened.offset_keys()}
        return {
            name: Lazy(
                part.get_shape(),
                _NARROW_TYPES.get(part.get_dtype(), torch.float32),
                functools.partial(_read, file, name),
            )
            for name, part in parts.items()
        }


def _read(file: Path, name: str) -> torch.Tensor:
    with safetensors.safe_open(file, "pt") as opened:
        return opened.get_tensor(name)


def _own_files(folder: Path, pattern: str) -> list[Path]:
    return sorted(file for file in folder.glob(pattern) if _is_own(file.name))


def _is_own(name: str) -> bool:
    """Whether a file may hold the model's weights. macOS leaves hidden twins in an archive."""
    return "/" not in name and not name.startswith((".", *_OTHER_FILES))


def _takes_pickles(folder: Path, named: str | None, load_format: str) -> bool:
    """Whether to look for `pytorch_model.bin`, which by default is the last resort."""
    if named or load_format == "safetensors":
        return False
    found = _own_files(folder, "*.safetensors") + _own_files(folder, f"*{_INDEX}")
    return load_format == "pt" or not found


def _index(folder: Path, named: str | None, load_format: str) -> Path | None:
    if named:
        return folder / named if named.endswith(".index.json") else None
    if _takes_pickles(folder, named, load_format):
        index = folder / _PICKLED_INDEX
        return index if index.is_file() and not (folder / _PICKLED_FILE).is_file() else None
    if (folder / _SINGLE_FILE).is_file():
        return None
    if (usual := folder / f"model{_INDEX}").is_file():
        return usual
    found = _own_files(folder, f"*{_INDEX}")
    if len(found) > 1:
        raise CheckpointError(f"{found[0]} and {found[1].name} both list weights. Keep one.")
    return found[0] if found else None


def _weight_map(index: Path) -> Mapping[str, str]:
    try:
        return {
            name: str(file) for name, file in json.loads(index.read_bytes())["weight_map"].items()
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{index} is damaged: {error!r}.") from None
