from types import SimpleNamespace

import pytest

from vllm_qaic.backends import memory
from vllm_qaic.backends.memory import DeviceMemory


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
