"""Make vLLM's memory snapshots and profiles describe the back end's memory."""

import gc
from types import ModuleType

import torch

from vllm_qaic.patch.base import Overlay, Patch


def _get_memory_info(device: object = None) -> tuple[int, int]:
    from vllm_qaic.backends.memory import device_memory

    memory = device_memory()
    return memory.free, memory.total


def _build(mem_utils: ModuleType) -> dict[str, object]:
    # Torch allocates nothing on the device, so it has no statistics and no cache.
    accelerator = Overlay(
        torch.accelerator,
        get_memory_info=_get_memory_info,
        memory_stats=lambda device=None: {},
        memory_reserved=lambda device=None: 0,
        reset_peak_memory_stats=lambda device=None: None,
        empty_cache=lambda: None,
    )
    return {
        "torch": Overlay(torch, accelerator=accelerator),
        # A profile collects twice to free dead tensors, which here would only delay the start.
        "gc": Overlay(gc, collect=lambda: 0),
    }


PATCH = Patch(
    name="patch_mem_utils",
    module="vllm.utils.mem_utils",
    targets=dict.fromkeys(["MemorySnapshot", "memory_profiling", "torch", "gc"]),
    why="the worker measures its memory with vLLM's profiler, which needs a torch accelerator",
    remove_when="MemorySnapshot and memory_profiling ask the platform for their figures",
    build=_build,
    required=True,
)
