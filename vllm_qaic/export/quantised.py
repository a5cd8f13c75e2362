"""Quantised checkpoints: each weight is unpacked to float32 as the exporter comes to it.

Scales that round activations or the KV cache are left aside: those keep the back end's formats.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from vllm_qaic.errors import CheckpointError, UnsupportedError
from vllm_qaic.export.lazy import Lazy, read

Tensors = Mapping[str, torch.Tensor]
# A weight's name and shape, and how to compute it.
_Unpacked = Iterator[tuple[str, tuple[int, ...], Callable[[], torch.Tensor]]]

# Where AWQ keeps each of 8 columns in a word.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
_MLP_OUTPUTS = ("c_proj", "dense_4h_to_h", "down_proj", "fc_out", "fc2")
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


def check_scheme(scheme: Mapping[str, Any]) -> None:
    """`scheme` is the quantization_config of config.json."""
    method = scheme.get("quant_method")
    if method not in METHODS:
        raise UnsupportedError(
            f"The checkpoint is quantised with {method!r}. Supported are {', '.join(METHODS)}."
        )
    allowed: dict[str, dict[str, tuple[Any, ...]]] = {
        "awq": {"bits": (4,), "w_bit": (4,), "version": ("gemm",), "backend": ("autoawq", "auto")},
        "gptq": {"bits": (2, 4, 8), "checkpoint_format": ("gptq", "gptq_v2"), "dynamic": ()},
        "compressed-tensors": {"format": _COMPRESSED_FORMATS, "transform_config": ()},
    }
    for key, values in allowed.get(method, {}).items():
        if (value := scheme.get(key)) and str(value).lower() not in map(str, values):
            raise UnsupportedError(f"{method} checkpoints with {key}={value!r} are not supported.")


def unpack(tensors: Tensors, scheme: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The checkpoint's tensors, with those that an unquantised one would have."""
    try:
        weights = METHODS[scheme["quant_method"]](tensors, scheme)
        return {**tensors, **{n: Lazy(shape, torch.float32, make) for n, shape, make in weights}}
    except KeyError as error:
        raise CheckpointError(f"The quantised checkpoint lacks {error}.") from None


def _awq(tensors: Tensors, scheme: Mapping[str, Any]) -> _Unpacked:
    def columns(packed: torch.Tensor) -> torch.Tensor:
        return _fields(packed, 4)[..., _AWQ_PLACES].flatten(1)

    def weight(words: Any, zeros: Any, scales: Any, divisors: Any) -> torch.Tensor:
        by_group = columns(words).unflatten(0, (len(scales), -1))
        return ((by_group - columns(zeros)[:, None]) * scales[:, None]).flatten(0, 1).T / divisors

    divisors = _awq_divisors(tensors)
    for module in _modules(tensors, ".qweight"):
        parts = [tensors[f"{module}.{part}"] for part in ("qweight", "qzeros", "scales")]
        parts.append(divisors.get(module, torch.ones(1)))
        yield f"{module}.weight", (parts[2].shape[1], len(parts[0])), _later(weight, *parts)


def _awq_divisors(tensors: Tensors) -> dict[str, torch.Tensor]:
    """In an MLP with no gate, AWQ divides the activation. The next weight can take that over."""
    packed, divisors = set(_modules(tensors, ".qweight")), {}
    for activation in set(_modules(tensors, ".scales")) - packed:
        mlp = activation.rpartition(".")[0]
        following = packed & {f"{mlp}.{name}" for name in _MLP_OUTPUTS}
        if len(following) != 1:
            raise UnsupportedError(f"AWQ checkpoints with {activation}.scales are not supported.")
        divisors[following.pop()] = tensors[f"{activation}.scales"]
    return divisors


def _gptq(tensors: Tensors, scheme: Mapping[str, Any]) -> _Unpacked:
    bits = scheme["bits"]
    # The first format stores each zero point less one.
    offset = int(scheme.get("checkpoint_format", scheme.get("format")) != "gptq_v2")

    def weight(words: Any, zeros: Any, scales: Any, groups: Any) -> torch.Tensor:
        values, groups = _fields(words.T, bits).flatten(1), groups.long()
        zeros = (_fields(zeros, bits).flatten(1) + offset) % 2**bits
        return (values - zeros.T[:, groups]) * scales.T[:, groups]

    for module in _modules(tensors, ".qweight"):
        parts = [tensors[f"{module}.{part}"] for part in ("qweight", "qzeros", "scales")]
        depth = len(parts[0]) * 32 // bits
        size = scheme["group_size"] if scheme["group_size"] > 0 else depth
        groups = tensors.get(f"{module}.g_idx", torch.arange(depth) // size)
        yield f"{module}.weight", (parts[0].shape[1], depth), _later(weight, *parts, groups)


def _fp8(tensors: Tensors, scheme: Mapping[str, Any]) -> _Unpacked:
    def weight(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        if block := scheme.get("weight_block_size"):
            rows, columns = (torch.arange(values.shape[at]) // block[at] for at in (-2, -1))
            return values.float() * scales[..., rows[:, None], columns]
        return values.float() * scales.reshape(*scales.shape, *[1] * (values.ndim - scales.ndim))

    # Whatever its name says, each is a factor.
    for suffix in ("_scale", "_scale_inv"):
        for name in _modules(tensors, suffix):
            if name in tensors:
                values = tensors[name]
                yield name, tuple(values.shape), _later(weight, values, tensors[name + suffix])


def _mxfp4(tensors: Tensors, scheme: Mapping[str, Any]) -> _Unpacked:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    weight = functools.partial(convert_moe_packed_tensors, dtype=torch.float32)
    for name in _modules(tensors, "_blocks"):
        blocks, scales = tensors[f"{name}_blocks"], tensors[f"{name}_scales"]
        experts, outputs, count, width = blocks.shape
        yield name, (experts, count * width * 2, outputs), _later(weight, blocks, scales)


def _compressed(tensors: Tensors, scheme: Mapping[str, Any]) -> _Unpacked:
    from compressed_tensors import QuantizationConfig
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.utils.match import match_name

    groups: list[Any] = list(QuantizationConfig.model_validate(scheme).config_groups.values())
    compressor = BaseCompressor.get_value_from_registry(scheme["format"])

    def weight(parts: Tensors, group: Any) -> torch.Tensor:
        return compressor.decompress({k: read(part) for k, part in parts.items()}, group)["weight"]

    for module in _modules(tensors, ".weight_scale"):
        named = [g for g in groups if any(match_name(module, target) for target in g.targets)]
        group = (named or [g for g in groups if "Linear" in g.targets] or groups)[0]
        suffixes = ("", "_packed", "_scale", "_shape", "_zero_point", "_g_idx")
        keys = (f"weight{suffix}" for suffix in suffixes)
        parts = {key: tensors[f"{module}.{key}"] for key in keys if f"{module}.{key}" in tensors}
        packed = "weight_packed" in parts
        shape = read(parts["weight_shape"]).tolist() if packed else parts["weight"].shape
        yield f"{module}.weight", tuple(shape), functools.partial(weight, parts, group)


def _modules(tensors: Tensors, suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]


def _later(function: Callable[..., torch.Tensor], *parts: torch.Tensor) -> Callable[[], Any]:
    return lambda: function(*map(read, parts))


def _fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The numbers in each 32-bit word, lowest first, along a new last axis."""
    return (words[..., None] >> torch.arange(0, 32, bits, dtype=torch.int32)) & (2**bits - 1)


METHODS: dict[str, Callable[[Tensors, Mapping[str, Any]], _Unpacked]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "compressed-tensors": _compressed,
    "mxfp4": _mxfp4,
}
