"""The cache keeps nothing that other code has built."""

import shutil

import pytest

from tests.devices import build
from vllm_qaic import sources
from vllm_qaic.store import Store


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of the plugin's code, which stands for it in every key."""
    copy = shutil.copytree(sources._PACKAGE, tmp_path / "code", ignore=lambda *_: ["__pycache__"])
    monkeypatch.setattr(sources, "_PACKAGE", copy)
    yield copy
    sources.source_digest.cache_clear()


def test_a_change_to_what_builds_a_program_builds_it_again(package, tiny, tmp_path):
    store = Store(tmp_path / "store")

    def is_built_after_a_change_to(name):
        with (package / name).open("a") as file:
            file.write("FIXED = True\n")
        sources.source_digest.cache_clear()
        return build(tiny("llama"), store).compiled

    assert is_built_after_a_change_to("export/rotary.py")
    assert is_built_after_a_change_to("graph/passes/sampler.py")
    assert is_built_after_a_change_to("backends/sim/compiler.py")
    assert not is_built_after_a_change_to("tools/proxy/router.py")
