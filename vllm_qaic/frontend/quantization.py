"""Makes vLLM accept `quantization="mxfp6"`, and leave quantised checkpoints to the exporter.

This imports vLLM's model layers, which need a resolved platform: import it inside a function.
"""

from typing import Any

import torch
from vllm.model_executor.layers.quantization import (
    QUANTIZATION_METHODS,
    register_quantization_config,
)
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from vllm_qaic.config.tables import CHECKPOINT_METHODS, MXFP6, UNPACKED


class Mxfp6Config(QuantizationConfig):
    """Only a name: weights are rounded when the graph is compiled, not by vLLM's layers."""

    name = MXFP6
    # The values of `quantization` for which it takes a quantised checkpoint.
    claims: tuple[str | None, ...] = (MXFP6,)

    def get_name(self) -> str:
        return self.name

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Any, user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return cls.name if user_quant in cls.claims else None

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


class UnpackedConfig(Mxfp6Config):
    name = UNPACKED
    claims = (None, UNPACKED, *CHECKPOINT_METHODS)


def register_methods() -> None:
    """A second call does nothing."""
    for method in (Mxfp6Config, UnpackedConfig):
        if method.name not in QUANTIZATION_METHODS:
            register_quantization_config(method.name)(method)
