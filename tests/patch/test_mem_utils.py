from types import SimpleNamespace

import pytest
import torch
from vllm.utils import mem_utils

from vllm_qaic.backends import memory
from vllm_qaic.backends.memory import DeviceMemory


@pytest.fixture
def card():
    card = SimpleNamespace(free=700)
    memory.use_memory_source(lambda: DeviceMemory(total=1000, free=card.free))
    yield card
    memory.use_memory_source(memory.host_memory)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a host with no accelerator")
@pytest.mark.parametrize("device", [None, "cpu", "qaic", "qaic:0"])
def test_snapshot_reads_the_back_end(card, stock, device):
    with stock(mem_utils), pytest.raises((RuntimeError, ValueError)):
        mem_utils.MemorySnapshot(device=device)
    snapshot = mem_utils.MemorySnapshot(device=device)
    assert (snapshot.total_memory, snapshot.free_memory) == (1000, 700)
    assert (snapshot.torch_memory, snapshot.non_torch_memory) == (0, 300)
    assert mem_utils.MemorySnapshot(device=device, auto_measure=False).total_memory == 0


def test_profile_counts_what_the_back_end_took(card):
    baseline = mem_utils.MemorySnapshot()
    card.free -= 200
    with mem_utils.memory_profiling(baseline, weights_memory=200) as profile:
        card.free -= 50
    assert profile.non_kv_cache_memory == 250


@pytest.mark.parametrize(
    ("limit", "expected"),
    [(None, (1000, 600)), ("max", (1000, 600)), ("5000", (1000, 600)), ("400", (400, 180))],
)
def test_host_memory_keeps_to_the_cgroup(tmp_path, monkeypatch, limit, expected):
    host = SimpleNamespace(total=1000, available=600)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: host)
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    if limit:
        (tmp_path / "memory.max").write_text(f"{limit}\n")
        (tmp_path / "memory.current").write_text("300\n")
        (tmp_path / "memory.stat").write_text("anon 220\nactive_file 30\ninactive_file 50\n")
    assert memory.host_memory() == DeviceMemory(*expected)
