"""Tensors that are read, and worked on, only when they are about to be written out.

transformers renames, joins and stacks a checkpoint's tensors as it loads them. Given these, it
only records those steps, so a model of any size needs the memory of one tensor.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

if TYPE_CHECKING:
    from vllm_qaic.checkpoints.four_bit import Bank, Codes

# These give their input again, unless they change its type.
_COPIES = ("alias", "clone", "detach", "_to_copy")
# These only arrange elements, so they can work on 16-bit ones.
_MOVERS = ("cat", "permute", "select", "slice", "split", "stack", "t", "transpose", "view")


class Lazy(torch.Tensor):
    """A tensor whose data `make` computes on demand. An operator on it gives another `Lazy`."""

    _make: Callable[[], torch.Tensor]
    # Whether it comes from quantised tensors, and its numbers if it is just one 4-bit weight.
    was_quantised = False
    four_bit: "Callable[[], Codes] | None" = None
    # Its numbers, if it is a bank of experts that was put together from 4-bit weights alone.
    four_bit_bank: "Bank | None" = None
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(
        cls: type, shape: Sequence[int], dtype: torch.dtype, make: Callable[[], torch.Tensor]
    ) -> "Lazy":
        """Make a tensor that has a shape and a type, and no storage."""
        tensor = torch.Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype)
        tensor._make = make
        return tensor

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, make: Callable[[], torch.Tensor]
    ) -> None:
        """Accept the arguments of `__new__`, which has done all the work."""

    @classmethod
    def __torch_dispatch__(
        cls,
        func: torch._ops.OpOverload,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        name = func.overloadpacket.__name__
        sources = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Lazy)]
        only_moves = name in _MOVERS and func is not torch.ops.aten.view.dtype
        fetch = read_stored if only_moves else read

        def derive(like: torch.Tensor, make: Callable[[], torch.Tensor]) -> Lazy:
            tensor = Lazy(like.shape, like.dtype, make)
            tensor.was_quantised = any(source.was_quantised for source in sources)
            return tensor

        def compute(index: int | None = None) -> torch.Tensor:
            given, named = tree_map_only(
                Lazy, lambda t: fetch(t).contiguous(), (args, kwargs or {})
            )
            result = func(*given, **named)
            return result if index is None else result[index]

        # A model's initialisation makes such a tensor to fill, even for a weight that is loaded.
        if name == "empty_like":
            return torch.empty(sources[0].shape, dtype=sources[0].dtype)
        if func._schema.is_mutable:
            raise RuntimeError(f"{func} would change one of the checkpoint's tensors in place")
        if "Tensor" not in str(func._schema.returns[0].type):
            return compute()
        given, named = tree_map_only(torch.Tensor, on_meta, (args, kwargs or {}))
        if "device" in named:
            named["device"] = "meta"
        like = func(*given, **named)
        if name in _COPIES and like.dtype == sources[0].dtype:
            same = derive(like, sources[0]._make)
            same.four_bit = sources[0].four_bit
            same.four_bit_bank = sources[0].four_bit_bank
            return same
        if isinstance(like, torch.Tensor):
            whole = derive(like, compute)
            if name in ("stack", "cat"):
                dim = cast(int, args[1] if len(args) > 1 else named.get("dim", 0))
                whole.four_bit_bank = _joined_bank(name, cast(list[torch.Tensor], args[0]), dim)
            return whole
        return [derive(part, functools.partial(compute, at)) for at, part in enumerate(like)]


def _joined_bank(name: str, tensors: Sequence[torch.Tensor], dim: int) -> "Bank | None":
    """The bank that comes of stacking experts, or of joining two projections of each expert."""
    lazy = [tensor for tensor in tensors if isinstance(tensor, Lazy)]
    experts = [[tensor.four_bit] for tensor in lazy if tensor.four_bit]
    if name == "stack" and dim == 0 and len(experts) == len(tensors):
        return experts
    banks = [tensor.four_bit_bank for tensor in lazy if tensor.four_bit_bank]
    if name == "cat" and dim % 3 == 1 and len(banks) == len(tensors):
        return [[part for own in expert for part in own] for expert in zip(*banks, strict=True)]
    return None


def read(tensor: torch.Tensor) -> torch.Tensor:
    """Compute a tensor's data, if it is `Lazy`."""
    return tensor._make().to(tensor.dtype) if isinstance(tensor, Lazy) else tensor.detach()


def read_stored(tensor: torch.Tensor) -> torch.Tensor:
    """As `read`, but a float32 tensor that the checkpoint holds in 16 bits is not widened."""
    if not isinstance(tensor, Lazy):
        return tensor.detach()
    data = tensor._make()
    is_narrow = data.dtype in (torch.float16, torch.bfloat16) and tensor.dtype == torch.float32
    return data if is_narrow else data.to(tensor.dtype)


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of the same shape and type on the meta device."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
