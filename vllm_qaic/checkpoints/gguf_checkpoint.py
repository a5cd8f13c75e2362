"""A GGUF file's weights, for the config of the model that it was made from."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from vllm_qaic import model_files
from vllm_qaic.checkpoints.checkpoint import Checkpoint
from vllm_qaic.checkpoints.lazy import Lazy
from vllm_qaic.checkpoints.libraries import format_library
from vllm_qaic.checkpoints.weight_files import GGUF_SUFFIX
from vllm_qaic.errors import CheckpointError, UnsupportedError
from vllm_qaic.models.architectures import meta_model

if TYPE_CHECKING:
    from gguf import GGUFReader, ReaderTensor


class _Layout(NamedTuple):
    """How llama.cpp stores a family."""

    architecture: str
    # Whether the two halves of each query and key head are interleaved.
    interleaves: bool = False


LAYOUTS = {
    "llama": _Layout("llama", interleaves=True),
    "mistral": _Layout("llama", interleaves=True),
    "qwen2": _Layout("qwen2"),
    "qwen3": _Layout("qwen3"),
}
# Llama 3's RoPE scaling, as a divisor for each frequency. The model works it out from its config.
_ROPE_TABLE = "rope_freqs.weight"
_REMEDY = "Give hf_config_path the model that the file was made from, or use hf_overrides."


class GgufCheckpoint(Checkpoint):
    """A checkpoint whose one file is a GGUF. Each weight is unpacked as it is exported."""

    @classmethod
    def at(
        cls,
        reference: str,
        config: PreTrainedConfig,
        *,
        revision: str | None = None,
        download_dir: str | None = None,
        token: str | bool | None = None,
    ) -> "GgufCheckpoint":
        """Locate a local file, or download `owner/repository:TYPE` from the hub."""
        if config.model_type not in LAYOUTS:
            raise UnsupportedError(
                f"GGUF files are supported for {', '.join(LAYOUTS)}, and this model is "
                f"{config.model_type}. Serve the model that the file was made from."
            )
        format_library("gguf")
        file = Path(reference)
        if not reference.endswith(GGUF_SUFFIX):
            file = _download(reference, revision, token, download_dir)
        return cls(file.parent, (file,), config)

    def saved_layers(self) -> int:
        """None may be left over, since the config is not the file's own."""
        return 0

    def _tensors(self, empty: torch.nn.Module) -> dict[str, torch.Tensor]:
        gguf = format_library("gguf")
        (file,) = self.files
        try:
            reader = gguf.GGUFReader(file)
        except Exception as error:  # The reader checks little, so numpy raises what it will.
            raise CheckpointError(f"{file} is damaged ({error}). Fetch it again.") from None
        layout = LAYOUTS[self.config.model_type]
        _check_metadata(file, reader, layout.architecture, self.config)
        _check_rope_table(file, reader, self.config)
        by_name = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
        table = gguf.get_tensor_name_map(
            by_name[layout.architecture], self.config.num_hidden_layers
        )
        names = {
            table.get_name(name, try_suffixes=(".weight", ".bias")): name
            for name in meta_model(self.config).state_dict()
        }
        heads = {
            "attn_q": self.config.num_attention_heads,
            "attn_k": self.config.num_key_value_heads,
        }
        tensors: dict[str, torch.Tensor] = {}
        for stored in reader.tensors:
            if stored.name == _ROPE_TABLE:
                continue
            kind = stored.name.rpartition(".")[0].rpartition(".")[2]
            interleaved = heads.get(kind, 0) if layout.interleaves else 0
            # GGUF lists the fastest axis first.
            shape = stored.shape[::-1].tolist()
            tensor = Lazy(shape, torch.float32, functools.partial(_unpack, stored, interleaved))
            tensor.was_quantised = stored.tensor_type != gguf.GGMLQuantizationType.F32
            tensors[names.get(stored.name, stored.name)] = tensor
        return tensors


def _unpack(stored: "ReaderTensor", interleaved_heads: int) -> torch.Tensor:
    try:
        data = format_library("gguf").dequantize(stored.data, stored.tensor_type)
    except NotImplementedError:
        raise UnsupportedError(
            f"{stored.name} is {stored.tensor_type.name}, which the gguf library cannot unpack."
        ) from None
    # A float32 tensor is still the file's read-only memory.
    weight = torch.from_numpy(np.require(data, np.float32, "W"))
    if interleaved_heads:
        return weight.unflatten(0, (interleaved_heads, -1, 2)).transpose(1, 2).flatten(0, 2)
    return weight


def _check_metadata(
    file: Path, reader: "GGUFReader", architecture: str, config: PreTrainedConfig
) -> None:
    """Refuse a config that is not this file's, where no tensor's shape would show it."""
    if reader.byte_order != "I":
        raise UnsupportedError(f"{file} has the byte order of another kind of processor.")
    if (split := reader.get_field("split.count")) and split.contents() > 1:
        raise UnsupportedError(f"{file} is one of several. Join them: llama-gguf-split --merge.")
    rope: Mapping[str, Any] = config.rope_parameters
    head_size = _head_size(config)
    own: dict[str, Any] = {
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.causal": getattr(config, "is_causal", True),
        "attention.scale": head_size**-0.5,
        "attention.sliding_window": getattr(config, "sliding_window", None) or 0,
        "rope.dimension_count": head_size,
        "rope.freq_base": rope["rope_theta"],
        "rope.scale_linear": rope.get("factor", 1),
        "rope.scaling.type": rope["rope_type"],
        "rope.scaling.factor": rope.get("factor", 1),
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings")
        or config.max_position_embeddings,
        "rope.scaling.attn_factor": rope.get("attn_factor", 1),
        "rope.scaling.yarn_attn_factor": rope.get("attention_factor") or rope.get("attn_factor", 1),
        "rope.scaling.yarn_ext_factor": rope.get("extrapolation_factor", 1),
        "rope.scaling.yarn_beta_fast": rope.get("beta_fast") or 32,
        "rope.scaling.yarn_beta_slow": rope.get("beta_slow") or 1,
    }
    expected: dict[str, Any] = {"general.architecture": architecture}
    expected |= {f"{architecture}.{key}": value for key, value in own.items()}
    for key, wanted in expected.items():
        found = field.contents() if (field := reader.get_field(key)) else "none"
        is_close = isinstance(found, float) and math.isclose(found, wanted, rel_tol=1e-6)
        if found not in ("none", wanted) and not is_close:
            raise CheckpointError(
                f"{file} has {key}={found!r}, and the model's config has {wanted!r}. {_REMEDY}"
            )


def _check_rope_table(file: Path, reader: "GGUFReader", config: PreTrainedConfig) -> None:
    """Refuse a config that would scale RoPE otherwise than the file's table, or than none."""
    rope: Mapping[str, Any] = config.rope_parameters
    count = _head_size(config) // 2
    wanted = torch.ones(count)
    if rope["rope_type"] == "llama3":
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
        wanted = rope["rope_theta"] ** -(torch.arange(count) / count) / scaled
    stored = next((tensor for tensor in reader.tensors if tensor.name == _ROPE_TABLE), None)
    found = torch.ones(count) if stored is None else _unpack(stored, 0)
    if found.shape != wanted.shape or not torch.allclose(found, wanted, rtol=1e-3):
        has = f"a {_ROPE_TABLE} for a factor of {found.max():g}" if stored else f"no {_ROPE_TABLE}"
        raise CheckpointError(
            f"{file} has {has}, which scales RoPE otherwise than the model's config, "
            f"{dict(rope)}. {_REMEDY}"
        )


def _head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _download(
    reference: str, revision: str | None, token: str | bool | None, cache: str | None
) -> Path:
    repository, _, kind = reference.rpartition(":")
    listed = model_files.list_on_hub(repository, revision, token)
    files = [name for name in listed if name.endswith(GGUF_SUFFIX)]
    endings = tuple(f"{mark}{kind}{GGUF_SUFFIX}".lower() for mark in "-._")
    found = [name for name in files if name.lower().endswith(endings)]
    if len(found) == 1 and (
        file := model_files.download(repository, found[0], revision, token, cache)
    ):
        return file
    raise CheckpointError(
        f"{repository} lists {len(found)} files of the type {kind}, among {files}. Name a type "
        "that has one file, or give the path of a local file, as you must offline."
    )
