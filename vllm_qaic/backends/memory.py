"""How many cores the host has, and how much memory the device has."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from vllm_qaic.config import QaicConfig

_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class DeviceMemory:
    """A device's total and free memory, in bytes."""

    total: int
    free: int


def host_memory() -> DeviceMemory:
    """The host's memory, within the container's limit (cgroup v2) if there is one."""
    host = psutil.virtual_memory()
    try:
        limit = int((_CGROUP / "memory.max").read_text())
        used = int((_CGROUP / "memory.current").read_text())
        stat = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # No cgroup, or its limit is "max".
        return DeviceMemory(host.total, host.available)
    # Cached files count as used, but the kernel drops them on demand.
    used -= int(stat.get("active_file", 0)) + int(stat.get("inactive_file", 0))
    return DeviceMemory(min(host.total, limit), min(host.available, max(limit - used, 0)))


def usable_cores() -> int:
    """The number of physical cores, or of the CPUs that this process may use if that is less."""
    allowed = len(psutil.Process().cpu_affinity())
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def threads_for(config: QaicConfig) -> int:
    """How many threads one replica's onnxruntime session gets."""
    return config.device.max_cpu_threads or max(1, usable_cores() // config.chips.replicas)


_source: Callable[[], DeviceMemory] = host_memory


def use_memory_source(source: Callable[[], DeviceMemory]) -> None:
    """Make `device_memory` ask `source` from now on, in this process."""
    global _source
    _source = source


def device_memory() -> DeviceMemory:
    """The device's memory at this moment: the host's, unless `use_memory_source` was called."""
    return _source()
