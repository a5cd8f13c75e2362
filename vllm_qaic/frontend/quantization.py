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
    """Registers "mxfp6" as a method in vLLM. It is only a name: the compiler rounds the weights."""

    name = MXFP6
    # The values of `quantization` for which it takes a quantised checkpoint.
    claims: tuple[str | None, ...] = (MXFP6,)

    def get_name(self) -> str:
        """The method's name, as `quantization` gives it."""
        return self.name

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: object, user_quant: str | None, hf_config: object = None
    ) -> str | None:
        """Claim a quantised checkpoint from vLLM's methods, if the user's choice is in `claims`."""
        return cls.name if user_quant in cls.claims else None

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        """Allow every usual dtype, as the back end fixes the arithmetic."""
        return [torch.float16, torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        """Ask for no CUDA capability."""
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        """Ask for no config file."""
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Mxfp6Config":
        """Make an instance, which has no options."""
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> None:
        """Quantise none of vLLM's layers, which are never built."""
        return None


class UnpackedConfig(Mxfp6Config):
    """The method that vLLM sees for a quantised checkpoint, whose weights the exporter unpacks."""

    name = UNPACKED
    claims = (None, UNPACKED, *CHECKPOINT_METHODS)


def register_methods() -> None:
    """Register both methods with vLLM. A second call does nothing."""
    for method in (Mxfp6Config, UnpackedConfig):
        if method.name not in QUANTIZATION_METHODS:
            register_quantization_config(method.name)(method)
