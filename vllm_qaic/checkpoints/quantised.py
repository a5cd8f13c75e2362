"""Quantised checkpoints: each weight is unpacked as the exporter comes to it.

Scales that round activations or the KV cache are left aside: those keep the back end's formats.
"""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from vllm_qaic.checkpoints import bnb
from vllm_qaic.checkpoints.four_bit import Codes
from vllm_qaic.checkpoints.lazy import Lazy, read
from vllm_qaic.errors import CheckpointError, QaicError, UnsupportedError
from vllm_qaic.models.four_bit import MLP_OUTPUTS, gptq_changes
from vllm_qaic.models.quant_config import NVFP4_GROUP

if TYPE_CHECKING:
    from compressed_tensors.quantization import QuantizationArgs

# Each method removes the tensors that it uses, so that what it leaves can be accounted for.
Tensors = dict[str, torch.Tensor]


class _Weight(NamedTuple):
    """A weight's name and shape, and how to compute it, or its 4-bit numbers if it has any."""

    name: str
    shape: tuple[int, ...]
    make: Callable[[], torch.Tensor]
    four_bit: Callable[[], Codes] | None = None

    def lazy(self) -> Lazy:
        """It as a float32 tensor."""
        tensor = Lazy(self.shape, torch.float32, self.make)
        tensor.was_quantised = True
        tensor.four_bit = self.four_bit
        return tensor


_Unpacked = Iterator[_Weight]
_Made = TypeVar("_Made")

# Where AWQ keeps each of 8 columns in a word.
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
_GPTQ_PARTS = ("qweight", "qzeros", "scales")
# Its later source lowers each zero point on its own, as AutoGPTQ's readers expect.
_LAST_GPTQMODEL_THAT_BORROWS = (7, 7)


def unpack(tensors: Mapping[str, torch.Tensor], scheme: Mapping[str, Any]) -> Tensors:
    """Replace quantised tensors with the `Lazy` float32 weights that they stand for."""
    left = dict(tensors)
    try:
        weights = list(METHODS[scheme["quant_method"]](left, scheme))
    except QaicError:
        raise
    except KeyError as error:
        raise CheckpointError(f"The quantised checkpoint lacks {error}.") from None
    except (ValueError, TypeError, IndexError, re.error) as error:
        raise CheckpointError(
            f"The quantization_config does not fit its weights: {error}"
        ) from None
    if twice := sorted(left.keys() & {weight.name for weight in weights}):
        raise CheckpointError(f"The checkpoint has {twice[0]} both quantised and not.")
    return left | {weight.name: weight.lazy() for weight in weights}


def _awq(tensors: Tensors, scheme: Mapping[str, Any]) -> _Unpacked:
    def columns(packed: torch.Tensor) -> torch.Tensor:
        return _fields(packed, 4)[..., _AWQ_ORDER].flatten(1)

    def codes(size: int, words: torch.Tensor, zeros: torch.Tensor, scales: torch.Tensor) -> Codes:
        groups = torch.arange(len(words)) // size
        return Codes(columns(words).byte().T, scales.T, columns(zeros).T, groups)

    def weight(numbers: Callable[[], Codes], divisors: torch.Tensor) -> torch.Tensor:
        return numbers().weight() / divisors

    divisors = _awq_divisors(tensors)
    for module in _modules(tensors, ".qweight"):
        words, zeros, scales = (tensors.pop(f"{module}.{part}") for part in _GPTQ_PARTS)
        depth = len(words)
        size = scheme.get("group_size", scheme.get("q_group_size", 128))
        groups = -(-depth // size) if size > 0 else 1
        _require_shape(f"{module}.scales", scales, (groups, words.shape[1] * 8))
        _require_shape(f"{module}.qzeros", zeros, (groups, words.shape[1]))
        numbers = _deferred(
            functools.partial(codes, size if size > 0 else depth), words, zeros, scales
        )
        make = _deferred(functools.partial(weight, numbers), divisors.get(module, torch.ones(1)))
        four_bit = None if module in divisors else numbers
        yield _Weight(f"{module}.weight", (scales.shape[1], depth), make, four_bit)


def _awq_divisors(tensors: Tensors) -> Tensors:
    """Take out the scales that divide an activation, by the module that reads that activation.

    AWQ has them in an MLP with no gate. The next weight can do the division instead.
    """
    packed = set(_modules(tensors, ".qweight"))
    divisors = {}
    for activation in set(_modules(tensors, ".scales")) - packed:
        mlp = activation.rpartition(".")[0]
        following = packed & {f"{mlp}.{name}" for name in MLP_OUTPUTS}
        if len(following) != 1:
            raise UnsupportedError(f"AWQ checkpoints with {activation}.scales are not supported.")
        divisors[following.pop()] = tensors.pop(f"{activation}.scales")
    return divisors


def _gptq(tensors: Tensors, scheme: Mapping[str, Any]) -> _Unpacked:
    def codes(
        own: Mapping[str, Any],
        words: torch.Tensor,
        zeros: torch.Tensor,
        scales: torch.Tensor,
        groups: torch.Tensor,
    ) -> Codes:
        values = _fields(words.T, own["bits"]).flatten(1).byte()
        return Codes(values, scales.T, _gptq_zeros(zeros, own).T, groups.long())

    def weight(numbers: Callable[[], Codes]) -> torch.Tensor:
        return numbers().weight()

    for module in _modules(tensors, ".qweight"):
        own = {**scheme, **gptq_changes(module, scheme.get("dynamic") or {})}
        words, zeros, scales = (tensors.pop(f"{module}.{part}") for part in _GPTQ_PARTS)
        depth = len(words) * 32 // own["bits"]
        width = words.shape[1]
        size = own["group_size"] if own["group_size"] > 0 else depth
        _require_shape(f"{module}.scales", scales, (-(-depth // size), width))
        _require_shape(f"{module}.qzeros", zeros, (len(scales), width * own["bits"] // 32))
        groups = torch.arange(depth) // size
        if own.get("desc_act") or f"{module}.g_idx" in tensors:
            groups = tensors.pop(f"{module}.g_idx")
        numbers = _deferred(functools.partial(codes, own), words, zeros, scales, groups)
        make = functools.partial(weight, numbers)
        yield _Weight(
            f"{module}.weight", (width, depth), make, numbers if own["bits"] == 4 else None
        )


def _gptq_zeros(words: torch.Tensor, scheme: Mapping[str, Any]) -> torch.Tensor:
    """Unpack the zero points. The first format stores each less one, and writers differ for 0."""
    bits = scheme["bits"]
    if str(scheme.get("checkpoint_format") or scheme.get("format")).lower() == "gptq_v2":
        return _fields(words, bits).flatten(1)
    writer = re.search(r"gptqmodel:(\d+)\.(\d+)", str((scheme.get("meta") or {}).get("quantizer")))
    if writer and tuple(map(int, writer.groups())) <= _LAST_GPTQMODEL_THAT_BORROWS:
        # It subtracts from the whole word, so a 0 borrows from its neighbour.
        ones = sum(1 << shift for shift in range(0, 32, bits))
        return _fields(words + ones, bits).flatten(1)
    return (_fields(words, bits).flatten(1) + 1) % 2**bits


def _fp8(tensors: Tensors, scheme: Mapping[str, Any]) -> _Unpacked:
    def weight(block: Sequence[int], values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return values.float() * _spread(scales, values.shape, block)

    # Whatever its name says, each is a factor.
    for suffix in ("_scale", "_scale_inv"):
        for name in filter(tensors.__contains__, _modules(tensors, suffix)):
            values = tensors.pop(name)
            scales = tensors.pop(name + suffix)
            rows, columns = values.shape[-2:]
            by_row = scales.numel() > values.shape[:-2].numel()
            block = scheme.get("weight_block_size") or (1 if by_row else rows, columns)
            _require_scales(name + suffix, scales, values.shape, block)
            make = _deferred(functools.partial(weight, block), values, scales)
            yield _Weight(name, tuple(values.shape), make)


def _mxfp4(tensors: Tensors, scheme: Mapping[str, Any]) -> _Unpacked:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    # bfloat16 holds each of its values exactly.
    weight = functools.partial(convert_moe_packed_tensors, dtype=torch.bfloat16)
    for name in _modules(tensors, "_blocks"):
        blocks = tensors.pop(f"{name}_blocks")
        scales = tensors.pop(f"{name}_scales")
        experts, outputs, count, width = blocks.shape
        _require_shape(f"{name}_scales", scales, (experts, outputs, count))
        yield _Weight(
            name, (experts, count * width * 2, outputs), _deferred(weight, blocks, scales)
        )


def _compressed(tensors: Tensors, scheme: Mapping[str, Any]) -> _Unpacked:
    from compressed_tensors import QuantizationConfig
    from compressed_tensors.utils.match import match_targets

    # The library is stricter about the rest, which does not matter here.
    config = QuantizationConfig.model_validate({"config_groups": scheme["config_groups"]})
    groups: list[Any] = list(config.config_groups.values())
    by_target = {target: group.weights for group in groups for target in group.targets}
    for module in _modules(tensors, ".weight_scale"):
        kind = torch.nn.Embedding if "embed_tokens" in module else torch.nn.Linear
        targets = match_targets(module, kind(1, 1, device="meta"), by_target)
        # A target may be a class, or a name that transformers has changed since.
        if not targets and len(groups) > 1:
            raise CheckpointError(f"{module} is quantised, and none of config_groups targets it.")
        args = by_target[targets[0]] if targets else groups[0].weights
        if args is None:
            raise CheckpointError(f"{module} is quantised, and its config group has no weights.")
        if args.type == "float" and args.num_bits == 4:
            tensors.pop(f"{module}.input_global_scale", None)
            yield _nvfp4(tensors, f"{module}.weight", "_packed", "_global_scale", torch.div)
        elif args.strategy == "tensor_group":
            raise UnsupportedError(f"{module} has the strategy tensor_group, and is not NVFP4.")
        else:
            yield _compressed_weight(tensors, f"{module}.weight", args)


def _modelopt(tensors: Tensors, scheme: Mapping[str, Any]) -> _Unpacked:
    if scheme["quant_algo"].lower() == "fp8":
        yield from _fp8(tensors, scheme)
        return
    for module in _modules(tensors, ".weight_scale"):
        yield _nvfp4(tensors, f"{module}.weight", "", "_scale_2", torch.mul)


def _nvfp4(
    tensors: Tensors,
    name: str,
    values_suffix: str,
    overall_suffix: str,
    rescale: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> _Weight:
    """Unpack 4-bit floats that have an FP8 scale for each group, and one more for the tensor.

    The two layouts differ in their names, and in whether the last scale multiplies or divides.
    """
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    values = tensors.pop(name + values_suffix)
    scales = tensors.pop(f"{name}_scale")
    overall = tensors.pop(name + overall_suffix)
    if (values.dtype, values.ndim, scales.dtype) != (torch.uint8, 2, torch.float8_e4m3fn):
        raise CheckpointError(f"{name} is not NVFP4: a matrix of bytes, with scales in FP8.")
    shape = (len(values), values.shape[1] * 2)
    block = (1, NVFP4_GROUP)
    _require_shape(f"{name}_scale", scales, _scale_shape(shape, block))
    _require_shape(name + overall_suffix, overall, ())

    def weight(values: torch.Tensor, scales: torch.Tensor, overall: torch.Tensor) -> torch.Tensor:
        numbers = unpack_fp4_from_uint8(values, *shape, dtype=torch.float32)
        return numbers * _spread(rescale(scales.float(), overall.reshape(())), shape, block)

    return _Weight(name, shape, _deferred(weight, values, scales, overall))


def _bitsandbytes(tensors: Tensors, scheme: Mapping[str, Any]) -> _Unpacked:
    for state in [name for name in tensors if bnb.STATE in name]:
        yield _Weight(state.partition(bnb.STATE)[0], *bnb.take_weight(tensors, state))


def _compressed_weight(tensors: Tensors, name: str, args: "QuantizationArgs") -> _Weight:
    """Unpack one weight. The library's own code would guess the block from the shapes."""
    from compressed_tensors.compressors import unpack_from_int32

    packed = f"{name}_packed" in tensors
    values = tensors.pop(f"{name}_packed" if packed else name)
    scales = tensors.pop(f"{name}_scale")
    shape = torch.Size(read(tensors.pop(f"{name}_shape")).tolist()) if packed else values.shape
    zeros = tensors.pop(f"{name}_zero_point", None)
    order = tensors.pop(f"{name}_g_idx", None)
    if zeros is None and not args.symmetric:
        raise KeyError(f"{name}_zero_point")
    blocks = {"channel": (1, shape[-1]), "group": (1, args.group_size), "tensor": shape[-2:]}
    block = blocks.get(args.strategy, args.block_structure)
    _require_scales(f"{name}_scale", scales, shape, block)

    def read_numbers() -> torch.Tensor:
        return unpack_from_int32(read(values), args.num_bits, shape) if packed else read(values)

    def read_groups() -> torch.Tensor | None:
        return None if order is None or (read(order) < 0).any() else read(order).long()

    def read_points() -> torch.Tensor:
        points = torch.zeros(scales.shape) if zeros is None else read(zeros)
        if packed and points.dtype == torch.int32:
            points = unpack_from_int32(points, args.num_bits, scales.shape, packed_dim=0)
        return points.float()

    def weight() -> torch.Tensor:
        numbers = read_numbers().float()
        groups = read_groups()
        if zeros is not None:
            numbers = numbers - _spread(read_points(), shape, block, groups)
        return numbers * _spread(read(scales), shape, block, groups)

    def codes() -> Codes:
        groups = read_groups()
        by_group = _scale_shape(shape, block)
        # The library's numbers are from -8 to 7.
        return Codes(
            (read_numbers() + 8).byte(),
            read(scales).reshape(by_group),
            (read_points() + 8).reshape(by_group),
            torch.arange(shape[-1]) // block[1] if groups is None else groups,
        )

    is_four_bit = packed and args.num_bits == 4 and len(shape) == 2 and block[0] == 1
    return _Weight(name, tuple(shape), weight, codes if is_four_bit else None)


def _scale_shape(shape: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))


def _spread(
    scales: torch.Tensor,
    shape: Sequence[int],
    block: Sequence[int],
    groups: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each element's scale. `groups` gives each column's block, if they are not in order."""
    rows = torch.arange(shape[-2]) // block[0]
    columns = torch.arange(shape[-1]) // block[1] if groups is None else groups
    return scales.reshape(_scale_shape(shape, block))[..., rows, :][..., columns]


def _require_scales(
    name: str, scales: torch.Tensor, shape: Sequence[int], block: Sequence[int]
) -> None:
    if scales.dtype != torch.float32:
        raise UnsupportedError(f"{name} is {scales.dtype}, and scales must be plain floats.")
    _require_shape(name, scales, _scale_shape(shape, block))


def _require_shape(name: str, tensor: torch.Tensor, shape: Sequence[int]) -> None:
    """Raise a CheckpointError unless `tensor` has `shape`, axes of length 1 aside."""
    if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
        raise CheckpointError(
            f"{name} has the shape {list(tensor.shape)}, and the quantization_config calls for "
            f"{list(shape)}."
        )


def _modules(tensors: Tensors, suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]


def _deferred(function: Callable[..., _Made], *parts: torch.Tensor) -> Callable[[], _Made]:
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
    "modelopt": _modelopt,
    "bitsandbytes": _bitsandbytes,
}
