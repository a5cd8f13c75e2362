"""The plugin's settings, parsed once. Nothing here imports vLLM or torch."""

from vllm_qaic.config.parse import parse_config
from vllm_qaic.config.schema import CompilerOptions, QaicConfig

__all__ = ["CompilerOptions", "QaicConfig", "parse_config"]
