"""Tensors that are read, and worked on, only when they are about to be written out.

transformers renames, joins and stacks a checkpoint's tensors as it loads them. Given these, it
only records those steps, so a model of any size needs the memory of one tensor.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch.utils._pytree import tree_map_only


class Lazy(torch.Tensor):
    """A tensor whose data `make` computes on demand. An operator on it gives another `Lazy`."""

    _make: Callable[[], torch.Tensor]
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
        def compute(index: int | None = None) -> torch.Tensor:
            given, named = tree_map_only(Lazy, lambda t: read(t).contiguous(), (args, kwargs or {}))
            result = func(*given, **named)
            return result if index is None else result[index]

        if func._schema.is_mutable:
            raise RuntimeError(f"{func} would change one of the checkpoint's tensors in place")
        if "Tensor" not in str(func._schema.returns[0].type):
            return compute()
        given, named = tree_map_only(torch.Tensor, on_meta, (args, kwargs or {}))
        if "device" in named:
            named["device"] = "meta"
        like = func(*given, **named)
        if isinstance(like, torch.Tensor):
            return Lazy(like.shape, like.dtype, compute)
        return [Lazy(t.shape, t.dtype, functools.partial(compute, i)) for i, t in enumerate(like)]


def read(tensor: torch.Tensor) -> torch.Tensor:
    """Compute a tensor's data, if it is `Lazy`."""
    return tensor._make().to(tensor.dtype) if isinstance(tensor, Lazy) else tensor.detach()


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of the same shape and type on the meta device."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
