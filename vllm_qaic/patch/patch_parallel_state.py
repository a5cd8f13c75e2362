"""Let vLLM make process groups, and clean up at shutdown, with no torch accelerator."""

import functools
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from vllm_qaic.patch.base import Overlay, Patch

if TYPE_CHECKING:
    from vllm.distributed.parallel_state import GroupCoordinator


def _nothing_cached() -> None:
    pass


def _build(parallel_state: ModuleType) -> dict[str, object]:
    from vllm.platforms import current_platform

    stock = parallel_state.GroupCoordinator.__init__

    @functools.wraps(stock)
    def init_on_host(self: "GroupCoordinator", *args: Any, **kwargs: Any) -> None:
        # vLLM turns the platform's name into a torch device. A group's tensors are the host's.
        current_platform.device_name = current_platform.device_type
        try:
            stock(self, *args, **kwargs)
        finally:
            del current_platform.device_name  # Uncovers the class's own value.

    # Changing what clean-up sees also serves the modules that have imported it by name.
    accelerator = Overlay(
        torch.accelerator, empty_cache=_nothing_cached, empty_host_cache=_nothing_cached
    )
    return {
        "GroupCoordinator.__init__": init_on_host,
        "torch": Overlay(torch, accelerator=accelerator),
    }


PATCH = Patch(
    name="patch_parallel_state",
    module="vllm.distributed.parallel_state",
    # The arguments pass through untouched, so any signature serves.
    targets={"GroupCoordinator.__init__": None, "cleanup_dist_env_and_memory": None, "torch": None},
    why="a KV connector's process groups, and the clean-up at shutdown, need a torch device",
    remove_when="groups use the platform's device_type, and clean-up checks for an accelerator",
    build=_build,
    required=True,
)
