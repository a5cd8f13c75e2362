"""vLLM's view of the card: a platform whose worker runs a compiled program."""

import argparse
import os
from typing import TYPE_CHECKING

import torch
from vllm.platforms.interface import Platform, PlatformEnum

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# `vllm serve` would spawn its engine, for CUDA's sake, and that imports vLLM all over again.
os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")


class QaicPlatform(Platform):
    """The platform that vLLM selects when the plugin is installed.

    vLLM imports this while it is half imported itself, so methods import what they need.
    """

    _enum = PlatformEnum.OOT
    device_name = "qaic"
    # Torch does not know the card, and every tensor that vLLM makes stays on the host.
    device_type = "cpu"
    dist_backend = "gloo"
    simple_compile_backend = "eager"
    device_control_env_var = "QAIC_VISIBLE_DEVICES"

    # A Ray node offers one of these for each replica that it can hold.
    ray_device_key = "QAIC"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        """The values that `dtype` may have. None of them changes the back end's arithmetic."""
        return [torch.float16, torch.float32, torch.bfloat16]

    @classmethod
    def is_aot_inference(cls) -> bool:
        """Always true: models are compiled ahead of time. The vendor's scripts ask this."""
        return True

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        """The platform's name, for every device."""
        return cls.device_name

    @classmethod
    def device_id_to_physical_device_id(cls, device_id: int) -> int:
        """Leave the id as it is, since the back end divides the chips among the replicas."""
        return device_id

    def is_sleep_mode_available(self) -> bool:
        """Always true: a sleeping worker closes its programs."""
        return True

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        """Always false: torch pins memory only for an accelerator of its own."""
        return False

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """Do nothing, since the device draws no random numbers of its own."""

    @classmethod
    def import_kernels(cls) -> None:
        """Do nothing, since vLLM's own kernels are not used."""

    @classmethod
    def pre_register_and_update(cls, parser: argparse.ArgumentParser | None = None) -> None:
        """Make vLLM accept mxfp6 and mxint8, and have a server drain before it stops."""
        from vllm_qaic.frontend.draining import DRAIN_SECONDS
        from vllm_qaic.frontend.quantization import register_methods
        from vllm_qaic.patch.patch_kv_cache_dtype import add_cli_choice

        register_methods()
        if parser is not None:
            add_cli_choice(parser)
            parser.set_defaults(shutdown_timeout=DRAIN_SECONDS)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        """Switch off torch.compile, since no torch model runs."""
        from vllm.config import CompilationMode

        vllm_config.compilation_config.mode = CompilationMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        """Plan the engine, attach the plan as `qaic_plan`, and choose the worker."""
        from vllm_qaic.compat import warn_if_untested
        from vllm_qaic.frontend.start import plan_engine

        # The plan travels with the config, so the engine's process need not make it again.
        if vllm_config.model_config is not None and not hasattr(vllm_config, "qaic_plan"):
            warn_if_untested()
            plan_engine(vllm_config)
