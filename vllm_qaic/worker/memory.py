"""Measure, with vLLM's memory profiler, what a program takes of its device's memory."""

from collections.abc import Callable
from typing import TypeVar

import psutil
from vllm.utils.mem_utils import MemorySnapshot, memory_profiling

from vllm_qaic.backends.memory import DeviceMemory, use_memory_source
from vllm_qaic.backends.protocol import Backend
from vllm_qaic.errors import DeviceError

_T = TypeVar("_T")


def profile_load(backend: Backend, load: Callable[[], _T]) -> tuple[_T, int]:
    """Call `load`. Returns its result, and the bytes of the device's memory that it took."""
    _watch(backend)
    planned_device = backend.summary
    # The profile takes its own snapshot first, and on a card each costs a call of qaic-util.
    with memory_profiling(MemorySnapshot(device="cpu", auto_measure=False)) as profile:
        result = load()
    # A back end that has moved to other chips, as a replica does, found those idle.
    before = profile.before_profile.non_torch_memory if backend.summary == planned_device else 0
    return result, max(0, profile.after_profile.non_torch_memory - before)


def bytes_in_use(backend: Backend) -> int | None:
    """How much of the device's memory is taken now. None if the device does not answer."""
    _watch(backend)
    try:
        return MemorySnapshot(device="cpu").non_torch_memory
    except DeviceError:
        return None


def _watch(backend: Backend) -> None:
    use_memory_source(backend.memory if backend.name == "card" else _process_memory)


def _process_memory() -> DeviceMemory:
    """The host's memory, as if only this process used it: what others do would blur a figure."""
    total = psutil.virtual_memory().total
    return DeviceMemory(total, total - psutil.Process().memory_info().rss)
