"""Tensors that are read, and worked on, only when they are about to be written out.

transformers renames, joins and stacks a checkpoint's tensors as it loads them. Given these, it
does all that on paper, so a model of any size needs the memory of one tensor.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


class Lazy(torch.Tensor):
    _make: Callable[[], torch.Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, shape: Sequence[int], dtype: torch.dtype, make: Any) -> "Lazy":
        tensor: Any = torch.Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype)
        tensor._make = make
        return tensor

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, make: Any) -> None:
        """All is done in __new__."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def compute(index: int | None = None) -> Any:
            given, named = tree_map_only(Lazy, lambda t: read(t).contiguous(), (args, kwargs or {}))
            result = func(*given, **named)
            return result if index is None else result[index]

        if func._schema.is_mutable:
            raise RuntimeError(f"{func} would change one of the checkpoint's tensors in place")
        if "Tensor" not in str(func._schema.returns[0].type):
            return compute()
        given, named = tree_map_only(torch.Tensor, on_meta, (args, kwargs or {}))
        like = func(*given, **named | ({"device": "meta"} if "device" in named else {}))
        if isinstance(like, torch.Tensor):
            return Lazy(like.shape, like.dtype, compute)
        return [Lazy(t.shape, t.dtype, functools.partial(compute, i)) for i, t in enumerate(like)]


def read(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._make().to(tensor.dtype) if isinstance(tensor, Lazy) else tensor.detach()


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
