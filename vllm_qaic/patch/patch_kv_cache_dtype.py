"""Makes vLLM accept `kv_cache_dtype="mxint8"`."""

import argparse
from types import ModuleType
from typing import Any, Literal, get_args, get_origin

import torch
from pydantic.dataclasses import rebuild_dataclass

from vllm_qaic.errors import PatchError
from vllm_qaic.patch.base import Patch

MXINT8 = "mxint8"


class _Mxint8Handler:
    name = MXINT8

    def torch_dtype(self) -> torch.dtype:
        return torch.int8

    def quant_mode(self) -> Any:
        from vllm.v1.kv_cache_interface import KVQuantMode

        return KVQuantMode.CUSTOM


def add_cli_choice(parser: argparse.ArgumentParser) -> None:
    """Let `--kv-cache-dtype mxint8` parse, if the parser has that flag and limits its values."""
    action = parser._option_string_actions.get("--kv-cache-dtype")
    if action is not None and action.choices is not None and MXINT8 not in action.choices:
        action.choices = [*action.choices, MXINT8]


def _widen_literal(cache_config: Any) -> None:
    # In place: a subclass would have to be rebound in every module that has imported the class.
    field = cache_config.__dataclass_fields__["cache_dtype"]
    if get_origin(field.type) is not Literal:
        raise PatchError(
            f"{PATCH.name} expects CacheConfig.cache_dtype to be a Literal, but this vLLM has "
            f"{field.type}. Install a vLLM release that vllm-qaic supports."
        )
    widened: Any = Literal[(*get_args(field.type), MXINT8)]
    field.type = cache_config.__annotations__["cache_dtype"] = widened
    cache_config.__pydantic_fields__["cache_dtype"].annotation = widened
    rebuild_dataclass(cache_config, force=True)


def _build(cache: ModuleType) -> dict[str, object]:
    if hasattr(cache, "register_kv_cache_dtype"):
        cache.register_kv_cache_dtype(MXINT8)(_Mxint8Handler)
    else:
        from vllm.utils.torch_utils import STR_DTYPE_TO_TORCH_DTYPE

        _widen_literal(cache.CacheConfig)
        STR_DTYPE_TO_TORCH_DTYPE[MXINT8] = torch.int8
    return {}


PATCH = Patch(
    name="patch_kv_cache_dtype",
    module="vllm.config.cache",
    targets={"CacheConfig.cache_dtype": None},
    why="vLLM's list of KV cache types lacks the card's mxint8",
    remove_when="every supported vLLM has register_kv_cache_dtype, which the platform can call",
    build=_build,
)
