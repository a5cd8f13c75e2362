"""Have vLLM make the worker's connector, and the process groups that it asks for first."""

import copy
from typing import TYPE_CHECKING

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import kv_transfer, parallel_state
from vllm.utils.system_utils import set_env_var, suppress_stdout

from vllm_qaic.features.kv_transfer.connector import QaicConnector

if TYPE_CHECKING:
    from vllm.v1.kv_cache_interface import KVCacheConfig


def start_worker_connector(
    vllm_config: VllmConfig, kv_cache_config: "KVCacheConfig"
) -> QaicConnector:
    """Make this engine's connector in the worker's role. vLLM's shutdown ends the groups."""
    if not parallel_state.model_parallel_is_initialized():
        _make_groups(vllm_config)
    # vLLM remembers one connector in a process, and would give this engine another's.
    kv_transfer.ensure_kv_transfer_shutdown()
    kv_transfer.ensure_kv_transfer_initialized(vllm_config, kv_cache_config)
    return kv_transfer.get_kv_transfer_group()


def _make_groups(vllm_config: VllmConfig) -> None:
    """Make groups whose one rank is this process. The engines in it share them."""
    # vLLM would otherwise join the groups of all data-parallel replicas, over the network.
    alone = copy.copy(vllm_config)
    alone.parallel_config = copy.copy(vllm_config.parallel_config)
    alone.parallel_config.data_parallel_size = 1
    # Gloo listens even with no peer, by default on the address of the host's name.
    with set_env_var("GLOO_SOCKET_IFNAME", "lo"), set_current_vllm_config(alone), suppress_stdout():
        if not torch.distributed.is_initialized():
            store = torch.distributed.HashStore()
            torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        parallel_state.init_distributed_environment(1, rank=0, local_rank=0, backend="gloo")
        parallel_state.ensure_model_parallel_initialized(1, 1)
