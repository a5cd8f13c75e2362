"""Memory snapshots and profiles that describe the back end's memory."""

import functools
from types import ModuleType
from typing import Any

import torch

from vllm_qaic.patch.base import Overlay, Patch


class _BackendAccelerator:
    """Stands in for `torch.accelerator`. Torch allocates nothing on the device."""

    def get_memory_info(self, device: object = None) -> tuple[int, int]:
        from vllm_qaic.backends.memory import device_memory

        memory = device_memory()
        return memory.free, memory.total

    def memory_stats(self, device: object = None) -> dict[str, int]:
        return {}

    def memory_reserved(self, device: object = None) -> int:
        return 0

    def reset_peak_memory_stats(self, device: object = None) -> None:
        pass

    def empty_cache(self) -> None:
        pass


def _build(mem_utils: ModuleType) -> dict[str, object]:
    from vllm.platforms import current_platform

    stock = mem_utils.MemorySnapshot.__post_init__

    @functools.wraps(stock)
    def post_init(self: Any) -> None:
        # Torch has no device of the platform's name.
        if self.device is None or str(self.device).split(":")[0] == current_platform.device_name:
            self.device = current_platform.device_type
        stock(self)

    return {
        "MemorySnapshot.__post_init__": post_init,
        "torch": Overlay(torch, accelerator=_BackendAccelerator()),
    }


PATCH = Patch(
    name="patch_mem_utils",
    module="vllm.utils.mem_utils",
    targets={
        "MemorySnapshot.__post_init__": "self",
        "MemorySnapshot.measure": None,
        "torch": None,
    },
    why="vLLM measures memory through torch.accelerator, which raises when there is none",
    remove_when="MemorySnapshot and memory_profiling ask the platform for their figures",
    build=_build,
)
