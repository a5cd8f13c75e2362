import pytest
import torch
from vllm.distributed import parallel_state
from vllm.distributed.parallel_state import GroupCoordinator, cleanup_dist_env_and_memory
from vllm.platforms import current_platform


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("use_all2all", [False, True])
def test_group_lives_on_the_host(world, stock, use_all2all):
    def make_group():
        return GroupCoordinator([[0]], 0, "gloo", True, use_all2all=use_all2all)

    with stock(parallel_state), pytest.raises(RuntimeError, match="qaic"):
        make_group()
    group = make_group()
    assert group.device == torch.device("cpu")
    tensor = torch.tensor([3.0], device=group.device)
    torch.distributed.all_reduce(tensor, group=group.device_group)
    assert tensor.item() == 3
    assert current_platform.device_name == "qaic"


def test_failed_group_restores_the_platform_name(world):
    with pytest.raises(AssertionError, match="local_rank"):
        GroupCoordinator([[0]], -1, "gloo", False)
    assert current_platform.device_name == "qaic"


def test_clean_up_needs_no_accelerator(world, stock, monkeypatch):
    def as_on_a_cpu_build():
        raise RuntimeError("no accelerator")

    monkeypatch.setattr(torch.accelerator, "empty_cache", as_on_a_cpu_build)
    monkeypatch.setattr(torch.accelerator, "empty_host_cache", as_on_a_cpu_build)
    cleanup_dist_env_and_memory()
    assert not torch.distributed.is_initialized()
    with stock(parallel_state), pytest.raises(RuntimeError, match="no accelerator"):
        cleanup_dist_env_and_memory()
