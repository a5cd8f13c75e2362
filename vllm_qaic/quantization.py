"""Makes vLLM accept `quantization="mxfp6"`.

This imports vLLM's model layers, which need a resolved platform: import it inside a function.
"""

from typing import Any

import torch
from vllm.model_executor.layers.quantization import (
    QUANTIZATION_METHODS,
    register_quantization_config,
)
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

MXFP6 = "mxfp6"


class Mxfp6Config(QuantizationConfig):
    """Only a name: weights are rounded when the graph is compiled, not by vLLM's layers."""

    def get_name(self) -> str:
        return MXFP6

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Mxfp6Config":
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> None:
        return None


def register_mxfp6() -> None:
    """Add `mxfp6` to vLLM's quantization methods. A second call does nothing."""
    if MXFP6 not in QUANTIZATION_METHODS:
        register_quantization_config(MXFP6)(Mxfp6Config)
